"""The one place that decodes a user's pictures."""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, TiffImagePlugin

from hoifast.errors import InputError
from hoifast.files import absolute
from hoifast.imaging.arrays import Array, from_array
from hoifast.imaging.recipe_text import TEXT_KINDS, Compressed, by_name, png_chunks, recipe_chunks

MAX_PIXELS = 100_000_000
LARGE_PROFILE = 100_000  # bytes
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF")  # Pillow's own; HEIC needs an extra
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
HEIC_HEADER = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
ANIMATED = "animated"  # in the `info` of a picture whose file has more frames
COLOURS = "colour_chunks"  # in that of a PNG that states its colours without a profile
_COLOUR_KINDS = b"cICP", b"sRGB", b"gAMA", b"cHRM"
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | Array

# Pillow refuses a PNG whose profile or workflow unpacks to over 1 MB, and has only this global setting.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16_000_000)
_filters = threading.Lock()  # the warning filters are the process's: restore them in order
_photos: WeakValueDictionary[int, Image.Image] = WeakValueDictionary()  # `read_photo`'s results, by id


def picture_suffixes() -> set[str]:
    """Those of the files that can be read."""
    return {
        *HEIC_SUFFIXES,
        *(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS),
    }


def read_photo(source: ImageSource, *, max_pixels: int = MAX_PIXELS, may_turn: bool = True) -> Image.Image:
    """An upright 8-bit copy to edit: RGB, or RGBA if any of it is transparent.

    Its `info` holds its colour profile and its recipe. The rest, such as where it was taken, is left behind.
    A front end that reads a photo to check it can pass it on, and it is not copied again.
    """
    if (known := _photos.get(id(source))) is not None:
        return known
    image = decode(source, max_pixels=max_pixels, may_turn=may_turn)
    photo, profile = to_rgb(image), image.info.get("icc_profile")
    photo = photo.copy() if photo is image else photo  # which is the caller's, or remembers its EXIF data
    kept = (ANIMATED,) if profile and image.mode[0] not in "RP" else (ANIMATED, COLOURS)
    photo.info = {key: image.info[key] for key in kept if key in image.info}
    photo.info.update(recipe_chunks(image).items())
    if profile and profile[16:20] == b"RGB " and image.mode[0] in "RP":
        photo.info["icc_profile"] = profile
    _photos[id(photo)] = photo
    return photo


def photo_notes(photo: Image.Image) -> list[str]:
    """What `read_photo` left behind that a user would miss."""
    return ["The picture has several frames, and the result has only one."] if ANIMATED in photo.info else []


def read_image(source: ImageSource, *, max_pixels: int = MAX_PIXELS, may_turn: bool = True) -> Image.Image:
    """`read_photo` as a network sees it: always RGB.

    Labels that state no size may be of the stored pixels or of the upright ones. `may_turn=False` refuses a
    picture in which those differ.
    """
    return flatten(read_photo(source, max_pixels=max_pixels, may_turn=may_turn))


def flatten(photo: Image.Image) -> Image.Image:
    """RGB, with white behind what is transparent."""
    if photo.mode != "RGBA":
        return photo
    flat = Image.new("RGB", photo.size, "white")
    flat.paste(photo, mask=photo)
    flat.info = photo.info.copy()
    return flat


def without_unused_alpha(photo: Image.Image) -> Image.Image:
    is_opaque = photo.mode == "RGBA" and photo.getchannel("A").getextrema()[0] == 255
    return photo.convert("RGB") if is_opaque else photo


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB or RGBA. Grey and CMYK go through their profile, to sRGB."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):  # `convert` would clip it
        levels, key = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((np.arange(2**16) / 257).round().astype(np.uint8)[levels])
        if key is not None:
            image.putalpha(Image.fromarray(levels != key))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    colours = image if image.mode == mode else image.convert(mode)
    if profile and image.mode in ("L", "LA", "CMYK"):
        colours = _in_srgb(image.getchannel("L") if image.mode == "LA" else image, profile, colours)
    return without_unused_alpha(colours)


def _in_srgb(stored: Image.Image, profile: bytes, plain: Image.Image) -> Image.Image:
    """`plain` is the picture without its profile, and lends its transparency."""
    with suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is damaged or does not fit
        srgb = ImageCms.createProfile("sRGB")
        shown: Any = ImageCms.profileToProfile(stored, io.BytesIO(profile), srgb, outputMode="RGB")
        if plain.mode == "RGBA":
            shown.putalpha(plain.getchannel("A"))
        return shown
    return plain


def encode_lossy(photo: Image.Image, kind: str, quality: int) -> bytes:
    """JPEG and WebP hold a profile uncompressed, so a large one is applied and left out."""
    if len(profile := photo.info.get("icc_profile") or b"") > LARGE_PROFILE:
        photo, profile = _in_srgb(photo.convert("RGB"), profile, photo), b""
    photo.save(file := io.BytesIO(), kind, quality=quality, icc_profile=profile)
    return file.getvalue()


def name_of(source: ImageSource, role: str = "the image") -> str:
    """What messages call it."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else role


def decode(
    source: ImageSource, role: str = "the image", *, max_pixels: int = MAX_PIXELS, may_turn: bool = True
) -> Image.Image:
    """Upright, in the mode that it was stored in. A PIL image that needs no change is not copied."""
    name = name_of(source, role)
    with _opened(source, name, max_pixels) as image:
        is_animated = image.format in FORMATS and getattr(image, "is_animated", False)
        chunks, was_turned = _png_chunks(image, TEXT_KINDS + _COLOUR_KINDS), _load(image)
    if is_animated:
        image.info[ANIMATED] = True
    if colours := {kind: data[:32] for kind, data in chunks if kind in _COLOUR_KINDS}:
        image.info[COLOURS] = colours
    for key, (kind, payload) in by_name(chunks).items():
        if (kind == b"zTXt" or (kind, payload[:1]) == (b"iTXt", b"\1")) and isinstance(
            image.info.get(key), str
        ):
            image.info[key] = Compressed.of(image.info[key], (kind, payload))

    turn = UPRIGHT.get(_orientation(image))
    if (was_turned or turn is not None) and not may_turn:
        raise InputError(f"{name} is turned by its EXIF data, and its labels state no size: add it")
    if not image.width * image.height:
        raise InputError(f"{name} has no pixels: give another")
    if image.mode == "F":
        raise InputError(f"{name} has floating-point pixels of no known range: save it with 8 or 16 bits")
    if image.mode == "I":  # of no known depth
        image = from_array(np.asarray(image), name)
    return image if turn is None else image.transpose(turn)


def read_chunks(source: ImageSource) -> dict[str, str]:
    """A PNG's text, or what a photo has kept. Pixels are decoded only if some of the text follows them."""
    with _opened(source, name_of(source), MAX_PIXELS) as image:
        if by_name(_png_chunks(image, TEXT_KINDS)).keys() - image.info.keys():
            image.load()
    return {str(name): text for name, text in image.info.items() if isinstance(text, str)}


def _png_chunks(image: Image.Image, kinds: tuple[bytes, ...]) -> list[tuple[bytes, bytes]]:
    if isinstance(image, PngImagePlugin.PngImageFile) and image.fp:  # which it drops once it is loaded
        return list(png_chunks(image.fp, kinds))
    return []


@contextmanager
def _opened(source: ImageSource, name: str, max_pixels: int) -> Iterator[Image.Image]:
    try:
        with ExitStack() as files:
            image = _open(source, name, files)
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        limit = f"{max_pixels / 10**6:g} megapixels"
        raise InputError(f"{name} is over the limit of {limit}: scale it down first") from None
    except Exception as error:  # Pillow's decoders share no narrower base
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _open(source: Any, name: str, files: ExitStack) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, Array):
        return from_array(source, name)
    if isinstance(source, str | os.PathLike):
        source = files.enter_context(absolute(Path(source)).open("rb"))
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif not hasattr(source, "read"):
        raise InputError(
            f"{name} should be a path, bytes, a binary file, a PIL image, an array or a tensor, "
            f"not {type(source).__name__}"
        )
    try:
        source.seek(0)
    except (AttributeError, OSError):  # a pipe
        source = io.BytesIO(source.read())
    try:  # Pillow's own warning starts just under our limit
        with _filters, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(source, formats=FORMATS)
    except Image.UnidentifiedImageError:
        source.seek(0)
        if HEIC_HEADER.match(source.read(12)):
            return _open_heic(source, name)
        raise InputError(f"{name} is not a picture in a known format: use {', '.join(FORMATS)}") from None


def _open_heic(file: BinaryIO, name: str) -> Image.Image:
    """pillow-heif's wheels are under the GPL, so it is an extra."""
    try:
        from pillow_heif import HeifImageFile

        file.seek(0)
        return HeifImageFile(file)
    except ImportError:
        raise InputError(f'{name} is HEIC: run pip install "hoifast[heic]", or save it as JPEG') from None
    except SyntaxError as error:
        raise InputError(f"{name} is a damaged HEIC file ({str(error).strip()}): export it again") from None


def _load(image: Image.Image) -> bool:
    """Decodes the pixels, and says whether the decoder turned them, as those of TIFF and HEIC do."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        image.load()
        return image.info.get("original_orientation") in UPRIGHT
    turned, filename = image.tag_v2.get(ExifTags.Base.Orientation) in UPRIGHT, image.filename
    image.filename = ""  # or Pillow maps an uncompressed file into memory, with the turned picture's width
    try:
        image.load()
    finally:
        image.filename = filename
    return turned


def _orientation(image: Image.Image) -> int:
    """`ImageOps.exif_transpose` also rewrites every other tag, and fails on those of an unusual type."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF data, which fails in many ways, leaves the pixels sound
        return 1
