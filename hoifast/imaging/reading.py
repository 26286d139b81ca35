"""The one place that reads a user's pictures and masks."""

import threading
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageOps

from hoifast.errors import InputError

MAX_PIXELS = 100_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF")
ImageSource = str | Path | Image.Image | BinaryIO
_filters = threading.Lock()  # the warning filters are the process's: restore them in order


def read_image(source: ImageSource, *, max_pixels: int = MAX_PIXELS, may_turn: bool = True) -> Image.Image:
    """An upright 8-bit RGB copy, as a viewer shows it: what is transparent is white.

    Labels that state no size may be of the stored pixels or of the upright ones. `may_turn=False` refuses a
    picture in which those differ.
    """
    image = upright(source, "the image", max_pixels, may_turn)
    if image.has_transparency_data:
        picture, colours = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        picture.paste(colours, mask=colours)
    else:
        picture = image.convert("RGB")
    # The pixels mean nothing without their profile. The rest, such as the place, is not passed on.
    coloured = image.mode in ("RGB", "RGBA", "P")
    picture.info = {key: value for key, value in image.info.items() if key == "icc_profile" and coloured}
    return picture


def read_mask(source: ImageSource, *, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Mode L: 255 where it is transparent; or white, if it is opaque or shows black and white."""
    image = upright(source, "the mask", max_pixels)
    grey, clear = image.convert("RGBA" if image.has_transparency_data else "L").convert("L"), _clear(image)
    bright = grey.point(lambda level: 255 * (level >= 128))
    if clear is None:
        return bright
    levels = grey.histogram(ImageOps.invert(clear))  # programs differ in the colour that they leave unseen
    black, white = sum(levels[:32]), sum(levels[-32:])
    if black and white and black + white > 0.95 * sum(levels):
        return ImageChops.subtract(bright, clear)
    return clear


def read_transparency(source: ImageSource, *, max_pixels: int = MAX_PIXELS) -> Image.Image | None:
    """Mode L: 255 where it is transparent, whatever its colours. None if that is nowhere."""
    return _clear(upright(source, "the mask", max_pixels))


def _clear(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    clear = image.convert("RGBA").getchannel("A").point(lambda alpha: 255 * (alpha < 128))
    return clear if clear.getbbox() else None


def upright(source: ImageSource, role: str, max_pixels: int, may_turn: bool = True) -> Image.Image:
    """Decoded, with 8 bits a channel."""
    name = source if isinstance(source, str | Path) else role
    if not isinstance(source, str | Path | Image.Image) and not hasattr(source, "read"):
        raise InputError(
            f"{role} should be a path, a binary file or a PIL image, not {type(source).__name__}"
        )
    too_large = f"{name} is over the limit of {max_pixels / 10**6:g} megapixels: scale it down first"
    try:
        if isinstance(source, Image.Image):
            image = source
        else:  # Pillow's own warning starts just under the default limit
            with _filters, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(source, formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        turned = image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
        image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a picture in a known format: use {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders share no narrower base
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None

    if turned and not may_turn:
        raise InputError(f"{name} is turned by its EXIF data, and its labels state no size: add it")
    if not image.width * image.height:
        raise InputError(f"{name} has no pixels: give another")
    if image.mode == "F":
        raise InputError(f"{name} has floating-point pixels of no known range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image
