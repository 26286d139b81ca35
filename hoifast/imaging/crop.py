"""The part of an outside picture that is worked on, and the ways back into that picture."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from hoifast.boxes import Box
from hoifast.imaging.composite import PREVIEW_PIXELS, Composite, Patch
from hoifast.imaging.composite import Size as Size

MARGIN = 0.15  # around the subject, as a share of its extent
FEATHER = 1 / 64  # as a share of the working size: a latent pixel at 512 px
SEAM = 1 / 128  # the same for a mask that the user drew, which may be tight
MAX_TONE_SHIFT = 32  # in 8-bit levels. With more, the painter has not tried to keep what is outside its mask
SHAPES = (8, 8), (9, 7), (10, 6), (12, 5), (16, 4)  # in eighths of the model's side


def working_sizes(native_size: int, factor: int) -> list[Size]:
    """Few, so that photos share batches and engines of fixed shapes."""
    unit = math.lcm(8, factor) * max(1, native_size // 64)
    sizes = [
        (unit * max(1, round(a * native_size / 8 / unit)), unit * max(1, round(b * native_size / 8 / unit)))
        for a, b in SHAPES
    ]
    return list(dict.fromkeys(turned for size in sizes for turned in (size, size[::-1])))


class Crop:
    """A crop around `subject`, at the first of `sizes` whose shape can hold it, or else the nearest.

    It is no smaller than its working size, unless the photo is or `enlarge` allows that many times.
    """

    def __init__(
        self,
        photo: Image.Image | Composite,
        subject: Box,
        sizes: Sequence[Size],
        *,
        margin: float = MARGIN,
        enlarge: float = 1,
    ) -> None:
        limit = np.array(photo.size)
        low, high = np.floor(subject[:2]).clip(0, limit), np.ceil(subject[2:]).clip(0, limit)
        extent = high - low

        def stretch(size: Size) -> float:
            """By how much the subject overflows the photo's largest crop of that shape."""
            return max(1.0, (extent / size).max() / (limit / size).min())

        self.size = size = min(sizes, key=stretch)
        zoom = min(max(1 / enlarge, (1 + 2 * margin) * (extent / size).max()), (limit / size).min())
        if 0.85 < zoom < 1 <= (limit / size).min():  # so slight an enlargement would only blur it
            zoom = 1
        sides = np.maximum((zoom * np.array(size)).round().clip(1, limit), extent).astype(int)
        corner = np.clip((low + high - sides) // 2, 0, limit - sides).astype(int)
        left, top, right, bottom = map(int, np.append(corner, corner + sides))
        self.photo, self.box = Composite.of(photo), (left, top, right, bottom)
        self.corner, self.zoom, self.side = corner, size / sides, math.sqrt(size[0] * size[1])

    def extract(self, picture: Image.Image | Composite) -> Image.Image:
        return Composite.of(picture).view(self.box, self.size)

    def extract_mask(self, mask: Image.Image) -> NDArray[np.bool_]:
        """[H, W]: the pixels that hold any of it."""
        pixels = np.prod(self.size / self.zoom)
        factor = int(np.clip(math.sqrt(pixels / PREVIEW_PIXELS), 1, 15))  # one pixel in 15×15 still shows
        covered = np.asarray(mask.reduce(factor, self.box), np.float32)
        return cv2.resize(covered, self.size, interpolation=cv2.INTER_AREA) > 0

    def points(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """(x, y, weight) from the photo's pixels to the crop's."""
        moved = points.copy()
        moved[:, :2] = (points[:, :2] - self.corner + 0.5) * self.zoom - 0.5
        return moved

    def lay_back(self, refined: Image.Image, region: NDArray[np.bool_]) -> Composite:
        """The photo with `refined` inside `region` ([h, w] latent pixels). The feathering goes inward."""
        inside = cv2.resize(region.astype(np.uint8), self.size, interpolation=cv2.INTER_NEAREST_EXACT)
        # Where the crop ends inside the photo, that edge is feathered too.
        left, top, right, bottom = self.box
        edges: tuple[Any, ...] = np.s_[:, 0], np.s_[0], np.s_[:, -1], np.s_[-1]
        width, height = self.photo.size
        for edge, cut in zip(edges, (left, top, width - right, height - bottom), strict=True):
            inside[edge] &= cut == 0
        # The outermost pixels have depth 1 or √2. At zero, they keep interpolation from spilling over.
        opacity = _opacity(_depth(inside) - 1.5, FEATHER * self.side)
        size = right - left, bottom - top
        guided = Image.fromarray(region).convert("L").resize(size, Image.Resampling.NEAREST)
        return self.paste(refined, ImageChops.darker(opacity.resize(size, Image.Resampling.BILINEAR), guided))

    def seam(self, hole: Image.Image) -> Image.Image:
        """The opacity for `paste` that fills `hole`, a mask of the photo's size. It is feathered inward."""
        left, top, right, bottom = hole.getbbox() or self.box
        left, top = max(left - 1, 0), max(top - 1, 0)  # with a rim, except at the photo's edge
        rimmed = hole.crop((left, top, min(right + 1, hole.width), min(bottom + 1, hole.height)))
        depth = _depth(np.asarray(rimmed))
        # A thin stroke would vanish in a seam that was wider than itself.
        width = max(1, min(SEAM * self.side / self.zoom.mean(), depth.max() / 2))
        return _opacity(depth, width).crop(np.subtract(self.box, (left, top, left, top)).tolist())

    def feathered(self, mask: NDArray[np.bool_]) -> Image.Image:
        """The same for a mask of the working size. Its rim stays clear, so that nothing spills over."""
        return _opacity(_depth(mask.astype(np.uint8)) - 1, SEAM * self.side)

    def paste(self, picture: Image.Image, opacity: Image.Image, *, fills_holes: bool = False) -> Composite:
        return self.photo.with_patch(Patch(self.box, picture, opacity, fills_holes))


def with_tone_of(before: Image.Image, painted: Image.Image, mask: NDArray[np.bool_]) -> Image.Image:
    """`painted`, less the shift in colour that a VAE has given to what lies outside `mask`."""
    pixels, sample = np.asarray(painted, np.int16), np.s_[::4, ::4]  # enough of them for a median
    gaps = (pixels[sample] - np.asarray(before)[sample])[~mask[sample]]
    if not gaps.size or np.abs(shift := np.median(gaps, axis=0)).max() > MAX_TONE_SHIFT:
        return painted
    return Image.fromarray((pixels - shift).clip(0, 255).astype(np.uint8))


def _depth(inside: NDArray[Any]) -> NDArray[Any]:
    """Each pixel's distance from the nearest zero."""
    return cv2.distanceTransform(inside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _opacity(depth: NDArray[Any], width: float) -> Image.Image:
    """It overwrites `depth`, which may be as large as the photo."""
    depth.clip(0, width, out=depth)
    depth *= 255 / width
    return Image.fromarray(depth.round(out=depth).astype(np.uint8))
