"""The regions that resampling repaints: capsules along weak limbs, and discs on hands and grips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hoifast.boxes import Box, overlap, union
from hoifast.imaging.crop import Crop
from hoifast.perception.findings import BONES, FACE, HANDS, Finding, bone_length, part_rows
from hoifast.perception.instances import Instance
from hoifast.perception.scene import Scene

# Radii, in lengths of a limb's bone. Too narrow a region leaves crumbs of the old limb.
LIMB_RADIUS, HAND_RADIUS, FACE_RADIUS = 0.75, 0.6, 0.55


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


def faces_of(scene: Scene) -> list[Capsule]:
    return [_face(person) for person in scene.people]


def depth_in(capsules: Sequence[Capsule], crop: Crop) -> NDArray[np.floating]:
    """[H, W]: how deep inside any of them each of the crop's pixels is."""
    points = (np.indices(crop.size[::-1])[::-1].transpose(1, 2, 0) + 0.5) / crop.zoom + crop.corner - 0.5
    return np.max([np.full(points.shape[:2], -1.0), *(capsule.depth(points) for capsule in capsules)], axis=0)


def _capsules(person: Instance, index: int) -> Iterator[Capsule]:
    points, bone = part_rows(person)[:, :2], bone_length(person)
    if index in FACE:
        face = _face(person)
        yield face._replace(radius=1.5 * face.radius)
    elif index in HANDS:
        yield Capsule(points[index], points[index], HAND_RADIUS * bone)
    else:  # the round end of a forearm's capsule is the disc that takes in its hand, and what that grips
        yield from (Capsule(points[a], points[b], LIMB_RADIUS * bone) for a, b in BONES if index in (a, b))


def _face(person: Instance) -> Capsule:
    points = np.asarray(person.joints, float)[FACE, :2]
    return Capsule(points[:3].mean(0), points[3:].mean(0), FACE_RADIUS * bone_length(person))
