"""Masks as programs written for OpenAI send them."""

from typing import BinaryIO

from PIL import Image, ImageChops, ImageStat

from hoifast.imaging.reading import read_image, read_mask, read_transparency, upright

SAME_PICTURE = 8  # the mean gap in grey levels that compression or resizing may leave


def read_openai_mask(file: BinaryIO, photo: Image.Image, max_pixels: int) -> Image.Image:
    """The photo itself means its hole, even if it is in black and white. The rest is for `read_mask`."""
    mask = upright(file, "the mask", max_pixels)
    if (hole := read_transparency(mask)) is not None:
        grey, visible = read_image(mask).convert("L"), ImageChops.invert(hole)
        gap = ImageChops.difference(grey, photo.convert("L").resize(grey.size))
        if ImageStat.Stat(gap, visible).mean[0] < SAME_PICTURE:
            return hole
    return read_mask(mask)
