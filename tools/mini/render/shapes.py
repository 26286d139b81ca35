"""Flat shapes, and the painter that turns a list of them into pixels and a map of parts."""

from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

Points = NDArray[np.float64]  # [..., 2]: x, y
Image = NDArray[np.uint8]  # [H, W, 3], RGB
Color = tuple[int, int, int]

SUPERSAMPLING = 3  # odd, so that each pixel has a sample at its centre
_FRACTION_BITS = 4


class Part(IntEnum):
    """What a pixel shows. Near and far are as the viewer sees them."""

    BACKGROUND = 0
    OBJECT = 1
    HEAD = 2
    TORSO = 3
    NEAR_ARM = 4
    FAR_ARM = 5
    NEAR_LEG = 6
    FAR_LEG = 7


@dataclass(frozen=True, eq=False)
class Shape:
    """A round-capped line through `points` (a disc if there is one point), optionally closed and filled."""

    points: Points  # [N, 2]
    width: float
    color: Color
    part: Part
    filled: bool = False
    opacity: float = 1.0


def line(points: ArrayLike, width: float, color: Color, part: Part = Part.OBJECT) -> Shape:
    return Shape(np.asarray(points, dtype=np.float64).reshape(-1, 2), width, color, part)


def polygon(points: ArrayLike, rounding: float, color: Color, part: Part = Part.OBJECT) -> Shape:
    return Shape(np.asarray(points, dtype=np.float64), rounding, color, part, filled=True)


def toward(degrees: ArrayLike) -> Points:
    """Unit vectors, anticlockwise from +x."""
    radians = np.radians(degrees)
    return np.stack([np.cos(radians), np.sin(radians)], axis=-1)


def turned(points: ArrayLike, degrees: float) -> Points:
    """`points` rotated about the origin."""
    return np.asarray(points, dtype=np.float64) @ toward([degrees, degrees + 90])


def bounds(shapes: list[Shape]) -> tuple[Points, Points]:
    low = np.concatenate([shape.points - shape.width / 2 for shape in shapes]).min(axis=0)
    high = np.concatenate([shape.points + shape.width / 2 for shape in shapes]).max(axis=0)
    return low, high


def _draw(canvas: NDArray[np.uint8], points: NDArray[np.int32], shape: Shape, value: Color | int) -> None:
    if shape.filled:
        cv2.fillPoly(canvas, [points], value, shift=_FRACTION_BITS)
    thickness = max(1, round(shape.width * SUPERSAMPLING))
    cv2.polylines(canvas, [points], shape.filled, value, thickness, shift=_FRACTION_BITS)


def paint(background: Image, shapes: list[Shape]) -> tuple[Image, NDArray[np.uint8]]:
    """Paints `shapes` (in pixels, centres at integers) in order. Returns the image and each pixel's Part."""
    height, width = background.shape[:2]
    canvas = cv2.resize(background, None, fx=SUPERSAMPLING, fy=SUPERSAMPLING, interpolation=cv2.INTER_LINEAR)
    parts = np.zeros(canvas.shape[:2], np.uint8)
    centre = SUPERSAMPLING // 2
    for shape in shapes:
        points = np.rint((shape.points * SUPERSAMPLING + centre) * 2**_FRACTION_BITS).astype(np.int32)
        points = np.concatenate([points[:1], points])  # a lone point still draws its cap
        before = canvas.copy() if shape.opacity < 1 else None
        _draw(canvas, points, shape, shape.color)
        if before is not None:
            canvas = cv2.addWeighted(canvas, shape.opacity, before, 1 - shape.opacity, 0)
        if shape.opacity > 0.5:
            _draw(parts, points, shape, int(shape.part))
    image = cv2.resize(canvas, (width, height), interpolation=cv2.INTER_AREA)
    return image, parts[centre::SUPERSAMPLING, centre::SUPERSAMPLING].copy()
