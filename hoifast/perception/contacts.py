"""The geometry of contact: an object's outline, and where joints come closest to it."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]


def outer_contours(mask: NDArray[np.bool_]) -> list[Points]:
    """A closed polygon [n, 2] of (x, y) through the boundary pixels of each piece. Holes have none."""
    polygons, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [polygon.reshape(-1, 2).astype(np.float64) for polygon in polygons]


def contour_points(contours: Sequence[Points], count: int | None) -> Points:
    """`count` points at equal steps along the contours, from the first vertex; with None, every vertex.

    The pieces of an object share the points in proportion to their perimeters.
    """
    starts = np.concatenate(contours)
    edges = np.concatenate([np.roll(contour, -1, axis=0) for contour in contours]) - starts
    lengths = np.linalg.norm(edges, axis=1)
    if count is None or not lengths.any():  # single pixels have no perimeter
        return starts
    ends = lengths.cumsum()
    positions = np.arange(count) * ends[-1] / count
    edge = np.searchsorted(ends, positions, side="right")
    along = 1 - (ends[edge] - positions) / lengths[edge]
    return starts[edge] + along[:, None] * edges[edge]


def closest_contacts(joints: Points, points: Points, pairs: int) -> Points:
    """Both ends of the `pairs` closest (joint, point) pairs: [2·pairs, 3] of (x, y, distance).

    Rows go joint, point, joint, point, the closest pair first. One joint may be in several pairs.
    """
    distances = np.hypot(joints[:, 0, None] - points[:, 0], joints[:, 1, None] - points[:, 1])
    flat = distances.ravel()
    near = (
        np.flatnonzero(flat <= np.partition(flat, pairs)[pairs])
        if pairs < flat.size
        else np.arange(flat.size)
    )
    closest = near[np.argsort(flat[near], kind="stable")[:pairs]]  # stable, so ties fall alike everywhere
    joint, point = np.unravel_index(closest, distances.shape)
    return np.column_stack([joints[joint, :2], flat[closest], points[point], flat[closest]]).reshape(-1, 3)
