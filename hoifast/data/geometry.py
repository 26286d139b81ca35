"""The checks on sizes and boxes that all annotation formats share."""

import math

from hoifast.boxes import Box, area, overlap
from hoifast.data.omissions import Unusable


def image_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    """Labelling tools write null or 0 for an image that they never opened."""
    size = int(width or 0), int(height or 0)
    return size if min(size) > 0 else None


def checked_box(box: Box, size: tuple[int, int] | None, layout: str) -> Box:
    """`box`, unless it is evidently not in pixels of an image of `size`, laid out as `layout` says."""
    if not math.isfinite(sum(box)):
        raise Unusable("a box is not finite")
    if max(box) < 2:
        raise Unusable("a box is in fractions of the image, not in pixels")
    if size and overlap(box, (0, 0, *size)) < area(box) / 2:
        raise Unusable(f"a box lies mostly outside its image, so it may not be {layout}")
    return box
