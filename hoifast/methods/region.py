"""The regions that resampling repaints: capsules along weak limbs, and discs on hands and grips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hoifast.boxes import Box, overlap, union
from hoifast.imaging.crop import Crop
from hoifast.perception.findings import BONES, FACE, HANDS, LIMBS, Finding, bone_length, part_rows
from hoifast.perception.instances import Instance
from hoifast.perception.scene import Scene

# Lengths are in bones of a limb. Too narrow a region leaves crumbs of the old limb.
LIMB_RADIUS, HAND_RADIUS, FACE_RADIUS, TRUNK_RADIUS = 0.6, 0.6, 0.55, 0.3
DOUBT_RADIUS = 0.8  # added at a joint of no confidence, whose true place may be far from its estimate
REACH = 2.3  # of a limb, from its root


class Capsule(NamedTuple):
    """All within `radius` of the segment from `start` to `end`, in the photo's pixels."""

    start: NDArray[np.floating]
    end: NDArray[np.floating]
    radius: float

    @property
    def box(self) -> Box:
        low, high = (
            np.minimum(self.start, self.end) - self.radius,
            np.maximum(self.start, self.end) + self.radius,
        )
        return low[0], low[1], high[0], high[1]

    def depth(self, points: NDArray[np.floating]) -> NDArray[np.floating]:
        """How far inside it each of `points` [..., 2] is, as a share of the radius. Negative outside."""
        axis, offsets = self.end - self.start, points - self.start
        along = np.clip(offsets @ axis / max(axis @ axis, 1e-9), 0, 1)
        return 1 - np.linalg.norm(offsets - along[..., None] * axis, axis=-1) / self.radius


@dataclass(frozen=True, eq=False)
class Region:
    """Weak parts of one person that are repainted together."""

    person: Instance
    findings: tuple[Finding, ...]
    capsules: tuple[Capsule, ...]

    @property
    def box(self) -> Box:
        return union(*(capsule.box for capsule in self.capsules))

    def joined(self, other: Self) -> Self:
        return type(self)(self.person, self.findings + other.findings, self.capsules + other.capsules)


def regions_of(scene: Scene, findings: Sequence[Finding], *, whole_person: bool) -> list[Region]:
    """The weakest first. A person's regions are one if they meet, or if a crop shows the `whole_person`."""
    regions: list[Region] = []
    for finding in findings:
        person = scene.people[finding.person]
        region = Region(person, (finding,), tuple(_capsules(person, finding.index)))
        for other in [each for each in regions if each.person is person]:
            if whole_person or overlap(other.box, region.box):
                regions.remove(other)
                region = other.joined(region)
        regions.append(region)
    return sorted(regions, key=lambda region: min(each.confidence for each in region.findings))


def _positions(person: Instance) -> NDArray[np.floating]:
    """[19, 2]. A joint with no place is parked anywhere, so it takes its nearest neighbour's."""
    rows = part_rows(person)
    for group in (FACE, *LIMBS):
        if placed := [index for index in group if rows[index, 2] > 0]:
            rows[list(group)] = rows[[min(placed, key=lambda each: abs(each - index)) for index in group]]
    return rows[:, :2]


def face_of(person: Instance) -> Capsule:
    points = _positions(person)[FACE]
    return Capsule(points[:3].mean(0), points[3:].mean(0), FACE_RADIUS * bone_length(person))


def trunk_of(person: Instance) -> Capsule:
    """Its upper half, which is one garment as a rule."""
    roots = _positions(person)[[limb[0] for limb in LIMBS]]
    return Capsule(roots[:2].mean(0), roots.mean(0), TRUNK_RADIUS * bone_length(person))


def depth_in(capsules: Sequence[Capsule], crop: Crop) -> NDArray[np.floating]:
    """[H, W]: how deep inside any of them each of the crop's pixels is."""
    points = (np.indices(crop.size[::-1])[::-1].transpose(1, 2, 0) + 0.5) / crop.zoom + crop.corner - 0.5
    depth = np.full(points.shape[:2], -1.0)
    for capsule in capsules:  # each only near its own box, since there may be hundreds
        reach = capsule._replace(radius=2 * capsule.radius).box
        (left, top), (right, bottom) = (
            ((np.reshape(reach, (2, 2)) - crop.corner) * crop.zoom).clip(0).astype(int)
        )
        near = np.s_[top : bottom + 1, left : right + 1]
        depth[near] = np.maximum(depth[near], capsule.depth(points[near]))
    return depth


def _capsules(person: Instance, index: int) -> Iterator[Capsule]:
    points, doubt, bone = _positions(person), 1 - part_rows(person)[:, 2].clip(0, 1), bone_length(person)
    if index in FACE:
        face = face_of(person)
        yield face._replace(radius=1.5 * face.radius)
    elif index in HANDS:
        yield Capsule(points[index], points[index], HAND_RADIUS * bone)
    else:
        for a, b in (each for each in BONES if index in each):
            yield Capsule(points[a], points[b], (LIMB_RADIUS + DOUBT_RADIUS * min(doubt[a], doubt[b])) * bone)
        # At a wrist or an ankle, this disc also takes in the hand or the foot, and what that touches.
        yield Capsule(points[index], points[index], (LIMB_RADIUS + DOUBT_RADIUS * doubt[index]) * bone)
        root = next(points[limb[0]] for limb in LIMBS if index in limb)
        yield from (Capsule(point, point, 0.5 * bone) for point in _strays(person, root))


def _strays(person: Instance, root: NDArray[np.floating]) -> Iterator[NDArray[np.floating]]:
    """Points of the person, in reach of a limb's `root`, that the skeleton does not explain: a spare limb."""
    joints, bone = _positions(person), bone_length(person)
    skeleton = [Capsule(joints[a], joints[b], 0.5 * bone) for a, b in BONES]
    skeleton += [face_of(person)._replace(radius=0.9 * bone), trunk_of(person)._replace(radius=0.9 * bone)]
    offsets = np.arange(-REACH, REACH, 0.2) * bone
    points = root + np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2)
    free = np.max([capsule.depth(points) for capsule in skeleton], axis=0) < 0
    inside = ((points >= 0) & (points < person.shape[::-1])).all(1)
    near = points[free & inside & (np.linalg.norm(points - root, axis=1) < REACH * bone)]
    return (point for point in near if person.covers(int(point[1]), int(point[0])))
