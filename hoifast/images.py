"""The one place that reads a user's picture."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import InputError

MAX_PIXELS = 100_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF")


def read_image(source: str | Path | Image.Image) -> Image.Image:
    """An upright 8-bit RGB copy, as a viewer shows it: what is transparent is white."""
    name = "the image" if isinstance(source, Image.Image) else source
    too_large = f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels: scale it down first"
    try:
        # Pillow's own warning starts just under this limit.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a picture in a known format: use {', '.join(FORMATS)}") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from None

    if image.mode == "F":
        raise InputError(f"{name} has floating-point pixels of no known range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    picture = Image.new("RGB", image.size, "white")
    colours = image.convert("RGBA")
    picture.paste(colours, mask=colours)
    if image.mode in ("RGB", "RGBA", "P") and "icc_profile" in image.info:
        picture.info["icc_profile"] = image.info["icc_profile"]  # the pixels mean nothing else without it
    return picture
