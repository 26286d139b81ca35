"""Masks as people save them: white on black, labels, an erased hole, or strokes on a transparent layer."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from PIL import Image, ImageChops, ImageOps

from hoifast.boxes import Box
from hoifast.errors import InputError, Option
from hoifast.imaging.reading import MAX_PIXELS, ImageSource, decode, flatten, to_rgb
from hoifast.request import MaskArea, Request

NOISE = 32  # the levels by which compression may move a flat colour
SAME_PICTURE = 8  # the mean gap in grey levels that compression or resizing may leave
MOST = 0.95  # the share of a drawing's pixels that are not on a soft edge
SAMPLE_SIDE = 512  # a mask's kind is judged on a sample of its pixels
MAX_LABELS = 16  # more colours than this are shades


def read_mask(
    source: ImageSource,
    photo: Image.Image,
    *,
    name: str = "mask",
    area: MaskArea | None = None,
    strict: bool = True,
    max_pixels: int = MAX_PIXELS,
) -> Image.Image:
    """Mode L and the size of `photo`, with 255 where `source` marks it and 0 elsewhere.

    `area` says which part of a mask with transparency is meant. Without it, strokes on a transparent layer
    are refused, unless `strict` is off: then they follow OpenAI's rule, and the transparent part is meant.
    `name` is the option that gave the mask.
    """
    role = f"the {name.replace('_', ' ')}"
    image, (width, height) = decode(source, role, max_pixels=max_pixels), photo.size
    # The smaller of the two was rounded to whole pixels.
    if abs(image.width * height - image.height * width) > max(*photo.size, *image.size):
        sizes = f"{image.width}x{image.height} and the image {width}x{height}"
        raise InputError(f"{role} is {sizes}: give them one shape", field=name)

    if image.mode.startswith("I;16") and (values := np.asarray(image)).max() < 2**15:
        labels = np.bincount(values.ravel()).astype(bool).cumsum() - 1  # nothing is white, so renumber them
        image = Image.fromarray(labels.clip(0, 127).astype(np.uint8)[values])
    if image.mode != "L" or image.has_transparency_data:
        image = to_rgb(image)
    hole = transparent_part(image)
    mask = _marked(image, role, name) if hole is None else _on_layer(image, hole, photo, area, strict)
    if mask is None:
        raise InputError(
            f"{role} is a mostly transparent layer with strokes on it, which can be read two ways: give ",
            Option("mask_area", "opaque"),
            " if the strokes are meant, or ",
            Option("mask_area", "transparent"),
            " if all the rest is",
            field=name,
        )
    return mask if mask.size == photo.size else mask.resize(photo.size, Image.Resampling.NEAREST)


def broken_part(photo: Image.Image, request: Request, mask: ImageSource | None) -> Image.Image | None:
    """What the user says is broken, as a mask of the photo's size."""
    if mask is None and not request.boxes:
        return None
    if mask is not None and request.boxes:
        raise InputError(
            Option("mask"), " and ", Option("boxes"), " each say what is broken: give one of them"
        )
    if request.method != "resample" or request.rounds == 0:
        given = Option("boxes" if request.boxes else "mask")
        raise InputError(given, " needs at least one round of ", Option("method", "resample"))
    if mask is None:
        return draw_boxes(request.boxes, photo.size)
    broken = read_mask(mask, photo, area=request.mask_area)
    if not broken.getbbox():
        raise InputError(Option("mask"), " is empty: what is broken should be white, or transparent")
    return broken


def transparent_part(photo: Image.Image) -> Image.Image | None:
    """Mode L: 255 where a photo is under half as opaque as its most opaque pixel. None if that is nowhere."""
    if photo.mode != "RGBA":
        return None
    alpha = photo.getchannel("A")
    hole = ImageOps.invert(_from_level(alpha, max(1, _peak(alpha) / 2)))
    return hole if hole.getbbox() else None


def draw_boxes(boxes: Sequence[Box], size: tuple[int, int], name: str = "boxes") -> Image.Image:
    """A box may reach over the edge. A pixel that it covers in part is inside."""
    mask = Image.new("L", size)
    for box in boxes:
        left, top = (max(0, math.floor(value)) for value in box[:2])
        right, bottom = (min(side, math.ceil(value)) for side, value in zip(size, box[2:], strict=True))
        if left >= right or top >= bottom:
            corners = ",".join(f"{value:g}" for value in box)
            raise InputError(
                f"the box {corners} is outside the {size[0]}x{size[1]} image: correct it", field=name
            )
        mask.paste(255, (left, top, right, bottom))
    return mask


def _marked(image: Image.Image, role: str, name: str) -> Image.Image:
    """In an opaque mask: what is white, or has the one colour that is not black."""
    value = reduce(ImageChops.lighter, image.split()[:3])
    colours = image.getcolors(MAX_LABELS) or []
    if len(colours) == 2 and value.histogram()[0]:
        return _from_level(value, 1)
    pixels = np.asarray(_sample(image.crop(value.getbbox())).convert("RGB"), np.float32).reshape(-1, 3)
    lit = pixels[pixels.max(1) >= pixels.max() / 2]
    is_grey = np.ptp(lit, axis=1).max() <= NOISE
    bright = _from_level(image.convert("L"), 128)
    if (is_grey and _peak(value) >= 128) or len(colours) == len(bright.getcolors() or ()):
        return bright  # white on black, or the lighter of two colours
    if not (colours or is_grey):  # one colour on black, with soft edges or compressed?
        hues = lit / lit.max(1, keepdims=True)
        if (np.abs(hues - np.median(hues, 0)).max(1) < 0.25).mean() > MOST:
            return _from_level(value, np.median(lit.max(1)) / 2)
    raise InputError(
        f"{role} has several colours or labels, so it does not say which is meant: "
        "make that part white and the rest black",
        field=name,
    )


def _on_layer(
    image: Image.Image, hole: Image.Image, photo: Image.Image, area: MaskArea | None, strict: bool
) -> Image.Image | None:
    """In a mask with transparency: mostly the hole. None if it could as well be the rest."""
    opaque = ImageOps.invert(hole)
    if area is not None:
        return hole if area == "transparent" else opaque
    grey = image.convert("L")
    # Only what is opaque counts, since programs differ in the colour that they leave unseen.
    levels = np.array(grey.histogram(opaque))
    most, commonest = MOST * levels.sum(), np.sort(levels)[::-1]
    may_be_strokes = strict and levels.sum() < image.width * image.height / 2
    if np.convolve(levels, np.ones(3)).max() >= most:  # one colour, which a plain photo may have too
        return None if may_be_strokes else hole
    if _shows(grey, opaque, photo):
        return hole
    black, white = levels[:NOISE].sum(), levels[-NOISE:].sum()
    if black and white and black + white > most and opaque.getbbox() != (0, 0, *image.size):
        return ImageChops.darker(_from_level(grey, 128), opaque)  # a drawn mask with a transparent margin
    return None if may_be_strokes and commonest[:MAX_LABELS].sum() > most else hole


def _shows(grey: Image.Image, opaque: Image.Image, photo: Image.Image) -> bool:
    """Whether the opaque part of a mask is the photo itself."""
    ours, theirs = _sample(grey), flatten(_sample(photo)).convert("L")
    gaps = np.asarray(ImageChops.difference(ours, theirs))[np.asarray(_sample(opaque)) > 0]
    return bool(gaps.sum() < SAME_PICTURE * gaps.size)


def _sample(image: Image.Image) -> Image.Image:
    return image.resize((SAMPLE_SIDE, SAMPLE_SIDE), Image.Resampling.NEAREST)


def _peak(channel: Image.Image) -> int:
    return int(np.flatnonzero(channel.histogram())[-1])


def _from_level(channel: Image.Image, lowest: float) -> Image.Image:
    return channel.point(lambda level: 255 * (level >= lowest))
