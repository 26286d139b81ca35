"""The part of an outside picture that is refined, and the way back into that picture."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..perception.scene import Scene

MARGIN = 0.15  # around the people and their object, as a share of their extent
FEATHER = 1 / 64  # as a share of the working size: a latent cell at 512 px


class Frame:
    """A crop around a scene's people and object, at about the model's resolution."""

    def __init__(self, photo: Image.Image, scene: Scene, native_size: int, factor: int) -> None:
        boxes = np.array([found.box for found in (*scene.people, *scene.objects)] or [(0, 0, *photo.size)])
        low, high, limit = boxes[:, :2].min(0), boxes[:, 2:].max(0), np.array(photo.size)
        # A square where the photo allows one, and never so small that it would have to be enlarged.
        sides = np.minimum(max(math.ceil((1 + 2 * MARGIN) * (high - low).max()), native_size), limit)
        corner = np.clip(((low + high - sides) / 2).round().astype(int), 0, limit - sides)
        left, top, right, bottom = map(int, np.append(corner, corner + sides))
        self.photo, self.box = photo, (left, top, right, bottom)
        # Sizes come from a short list, so that engines of fixed shapes are reused.
        unit = math.lcm(8, factor) * max(1, native_size // 64)
        units = (
            (sides * native_size / math.sqrt(sides.prod()) / unit).round().clip(1, 2 * native_size // unit)
        )
        self.size = (unit * int(units[0]), unit * int(units[1]))
        self.corner, self.zoom, self.feather = corner, self.size / sides, FEATHER * native_size

    def crop(self, picture: Image.Image) -> Image.Image:
        return picture.resize(self.size, Image.Resampling.LANCZOS, self.box)

    def points(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """(x, y, weight) from the photo's pixels to the crop's."""
        moved = points.copy()
        moved[:, :2] = (points[:, :2] - self.corner + 0.5) * self.zoom - 0.5
        return moved

    def lay_back(self, refined: Image.Image, region: NDArray[np.bool_]) -> Image.Image:
        """The photo with `refined` inside `region` ([h, w] latent cells). The feathering goes inward."""
        inside = cv2.resize(region.astype(np.uint8), self.size, interpolation=cv2.INTER_NEAREST_EXACT)
        # Where the crop ends inside the photo, that edge is feathered too.
        left, top, right, bottom = self.box
        edges: tuple[Any, ...] = np.s_[:, 0], np.s_[0], np.s_[:, -1], np.s_[-1]
        for edge, cut in zip(
            edges, (left, top, self.photo.width - right, self.photo.height - bottom), strict=True
        ):
            inside[edge] &= cut == 0
        # The outermost pixels have depth 1 or √2. At zero, they keep interpolation from spilling over.
        depth = cv2.distanceTransform(inside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        opacity = Image.fromarray(
            ((depth - 1.5).clip(0, self.feather) / self.feather * 255).round().astype(np.uint8)
        )
        size = right - left, bottom - top
        composite = self.photo.copy()
        composite.paste(
            refined.resize(size, Image.Resampling.LANCZOS),
            self.box,
            opacity.resize(size, Image.Resampling.BILINEAR),
        )
        return composite
