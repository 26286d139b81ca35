"""Where a limb may lie: capsules along its bones, around every place where a view has put them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import Box
from hoifast.perception.findings import BONES, FACE, LIMBS, bone_length
from hoifast.perception.instances import Instance

Points = NDArray[np.floating]
# Lengths are in bones of a limb. Too narrow a region leaves crumbs of the old limb.
LIMB_RADIUS, FACE_RADIUS, TRUNK_RADIUS = 0.8, 0.55, 0.3
REACH = 2.3  # of a limb, from its root


class Capsule(NamedTuple):
    """All within `radius` of the segment from `start` to `end`, in the picture's pixels."""

    start: Points
    end: Points
    radius: float

    def holds(self, points: Points) -> NDArray[np.bool_]:
        axis, offsets = self.end - self.start, points - self.start
        along = np.clip(offsets @ axis / max(float(axis @ axis), 1e-9), 0, 1)
        return np.linalg.norm(offsets - along[..., None] * axis, axis=-1) <= self.radius


def face_of(person: Instance, scale: float = 1) -> Capsule:
    points = _positions(np.asarray(person.joints))[FACE]
    return Capsule(points[:3].mean(0), points[3:].mean(0), scale * FACE_RADIUS * bone_length(person))


def trunk_of(person: Instance, scale: float = 1) -> Capsule:
    """Its upper half, which is one garment as a rule."""
    roots = _positions(np.asarray(person.joints))[[limb[0] for limb in LIMBS]]
    return Capsule(roots[:2].mean(0), roots.mean(0), scale * TRUNK_RADIUS * bone_length(person))


def limb_capsules(person: Instance, limb: Sequence[int], views: Points) -> Iterator[Capsule]:
    """`views` is [V, 17, 3]. Also covers what the skeleton leaves unexplained nearby, such as a spare arm."""
    bone, (root, middle, end) = bone_length(person), limb
    for points in map(_positions, views):
        yield Capsule(points[root], points[middle], LIMB_RADIUS * bone)
        yield Capsule(points[middle], points[end], LIMB_RADIUS * bone)

    joints = _positions(views[0])
    skeleton = [Capsule(joints[a], joints[b], 0.5 * bone) for a, b in BONES]
    skeleton += [face_of(person, scale=1.6), trunk_of(person, scale=3)]
    offsets = np.arange(-REACH, REACH, 0.2) * bone
    points = joints[root] + np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2)
    free = ~np.any([capsule.holds(points) for capsule in skeleton], axis=0)
    inside = ((points >= 0) & (points < person.shape[::-1])).all(1)
    for point in points[free & inside & (np.linalg.norm(points - joints[root], axis=1) < REACH * bone)]:
        if person.covers(int(point[1]), int(point[0])):
            yield Capsule(point, point, 0.5 * bone)


def draw(
    capsules: Sequence[Capsule], spared: Sequence[Capsule], size: tuple[int, int]
) -> tuple[Box, Image.Image] | None:
    """The box and the mask of `capsules` without `spared`, in a picture of `size`. None if it is empty."""
    mask = np.zeros(size[::-1], np.uint8)
    for level, group in (255, capsules), (0, spared):
        for each in group:
            start, end = (np.clip(point, -1e4, 1e4).round().astype(int).tolist() for point in each[:2])
            cv2.line(mask, start, end, level, max(1, round(2 * each.radius)))
    image = Image.fromarray(mask)
    return (box, image.crop(box)) if (box := image.getbbox()) else None


def _positions(joints: Points) -> Points:
    """[17, 2]. A joint with no confidence is parked anywhere, so it takes its nearest neighbour's place."""
    points = np.array(joints[:, :2], float)
    for group in (FACE, *LIMBS):
        if placed := [index for index in group if joints[index, 2] > 0]:
            points[list(group)] = points[[min(placed, key=lambda each: abs(each - index)) for index in group]]
    return points
