"""Which joints and hands of a scene are weak, and which only seem so because they cannot be seen."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hoifast.boxes import iou
from hoifast.perception.instances import Instance
from hoifast.perception.parts import WRISTS
from hoifast.perception.scene import Scene

_KINDS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
JOINT_NAMES = ("nose", *(f"{side} {kind}" for kind in _KINDS for side in ("left", "right")))  # COCO's order
PART_NAMES = (*JOINT_NAMES, "left hand", "right hand")
FACE, HANDS = range(5), (17, 18)
LIMBS = (5, 7, 9), (6, 8, 10), (11, 13, 15), (12, 14, 16)  # root, middle joint, end
BONES = tuple(bone for root, middle, end in LIMBS for bone in ((root, middle), (middle, end)))

WEAK_HAND = 0.5  # the mean confidence of its joints
REPORTED_GAIN = 0.1  # in confidence
CLEAR_CONFIDENCE = 0.3  # a detection is a person if three joints have this much
MIN_PERSON_EXTENT = 1 / 8  # of the picture's shorter side
HALF_HIDDEN = 3  # hidden joints of the limbs, from which on a figure is not whole
EDGE = 0.15  # within this many bones of the frame, something may go on beyond it
CUT = 0.5  # the frame cuts what lies along it for this many bones
HALVED = 0.8  # and from this length on, it cuts more than one limb

State = Literal["weak", "hidden", "hidden or broken"]


@dataclass(frozen=True)
class Finding:
    """A joint or a hand of low confidence."""

    person: int  # an index into `Scene.people`
    index: int  # into `PART_NAMES`
    confidence: float
    state: State

    @property
    def part(self) -> str:
        return PART_NAMES[self.index]

    def __str__(self) -> str:
        whose = f"person {self.person + 1}'s " if self.person else ""
        return f"{whose}{self.part} ({self.confidence:.2f})"


@dataclass(frozen=True)
class Repaired:
    """A weak joint or hand that is better in the result."""

    person: int  # an index into the first scene's `people`
    part: str  # such as "left knee"
    before: float  # its confidence
    after: float


def part_rows(person: Instance) -> NDArray[np.float64]:
    """[19, 3]: x, y and confidence of the joints, then of each hand as a whole. An unseen hand has 0."""
    joints = np.asarray(person.joints, float)
    rows = np.vstack([joints, joints[WRISTS] * [1, 1, 0]])
    hands = () if person.hands is None else person.hands[:2]
    for side, hand in enumerate(hands):
        if len(hands) == 1:
            side = int(np.linalg.norm(joints[WRISTS, :2] - hand[0, :2], axis=1).argmin())
        rows[HANDS[side]] = hand.mean(0)
    return rows


def bone_length(person: Instance) -> float:
    """The scale of a body, in pixels. Its area stands in where the limbs are foreshortened or lost."""
    joints = np.asarray(person.joints)
    lengths = [math.dist(joints[a, :2], joints[b, :2]) for a, b in BONES if joints[[a, b], 2].min() > 0]
    return max(float(np.median(lengths or 0)), 0.4 * math.sqrt(person.area), 1.0)


def score_with_hands(scene: Scene) -> float:
    """The pose score, in which each hand counts as one more joint if hands are looked for."""
    if "hands" not in scene.guidance.parts or not scene.people:
        return scene.score
    return float(np.mean([part_rows(person)[:, 2] for person in scene.people]))


def counterpart(instance: Instance, others: Iterable[Instance]) -> Instance | None:
    """Which of `others`, from another image, is in `instance`'s place."""
    match = max(others, key=lambda other: iou(other.box, instance.box), default=None)
    return match if match is not None and iou(match.box, instance.box) > 0.3 else None


def same_person(person: Instance, scene: Scene) -> Instance | None:
    return counterpart(person, scene.people)


def is_clear(person: Instance) -> bool:
    """Whether it is a person at all, and not a blur in the distance, a stray foot or a false detection."""
    extent = max(np.subtract(person.box[2:], person.box[:2])) / min(person.shape)
    return extent >= MIN_PERSON_EXTENT and np.sort(np.asarray(person.joints)[:, 2])[-3] >= CLEAR_CONFIDENCE


def why_unjudged(person: Instance, scene: Scene) -> str | None:
    """Why the pose model's confidences say nothing about this person, if so."""
    if not is_clear(person):
        return "no person is clear enough"
    if scene.calibration.whole_figures:
        own, *things = (_cut_lengths(each, bone_length(person)) for each in (person, *scene.objects))
        hidden = hidden_parts(person, scene) - {*FACE, *HANDS}
        if own.sum() >= HALVED or np.max(things, initial=0) >= CUT or len(hidden) >= HALF_HIDDEN:
            return "this pose model needs a whole figure"
    return None


def find(scene: Scene, *, faces: bool = False) -> list[Finding]:
    """The least confident first. They are only reported: low confidence does not show damage."""
    (low, high), parts, found = scene.calibration.weak_band, scene.guidance.parts, []
    for number, person in enumerate(scene.people):
        hidden = range(len(PART_NAMES)) if why_unjudged(person, scene) else hidden_parts(person, scene)
        for index, confidence in enumerate(part_rows(person)[:, 2].tolist()):
            if index in HANDS:
                doubtful, weak = "hands" in parts and 0 < confidence < WEAK_HAND, True
            else:
                doubtful = "body" in parts and confidence <= high and (faces or index not in FACE)
                weak = confidence >= low
            if doubtful:
                state: State = "hidden" if index in hidden else "weak" if weak else "hidden or broken"
                found.append(Finding(number, index, confidence, state))
    return sorted(found, key=lambda each: each.confidence)


def repaired(first: Scene, last: Scene, *, faces: bool) -> Iterator[Repaired]:
    for weak in sorted(find(first, faces=faces), key=lambda each: (each.person, each.index)):
        match = same_person(first.people[weak.person], last)
        after = 0.0 if match is None else float(part_rows(match)[weak.index, 2])
        if weak.state != "hidden" and after >= weak.confidence + REPORTED_GAIN:
            yield Repaired(weak.person, weak.part, weak.confidence, after)


def in_frame(person: Instance) -> NDArray[np.bool_]:
    """[17]. A pose model puts a joint that is beyond the frame at its edge."""
    return _margins(person).min(1) >= EDGE * bone_length(person)


def _margins(person: Instance) -> NDArray[np.float64]:
    """[17, 4]: each joint's distance from the left, top, right and bottom of the frame."""
    points = np.asarray(person.joints, float)[:, :2]
    return np.hstack([points, np.array(person.shape[::-1]) - 1 - points])


def hidden_parts(person: Instance, scene: Scene) -> set[int]:
    """The parts that may be beyond the frame, or behind something else."""
    bone, limits = bone_length(person), np.array(person.shape[::-1])
    cut = _cut_lengths(person, bone) >= CUT
    points, margins = np.asarray(person.joints)[:, :2], _margins(person)
    unplaced = np.asarray(person.joints)[:, 2] <= 0  # with no peak, a joint has no place
    hidden = set(np.flatnonzero(unplaced | ~in_frame(person)).tolist())
    for parent, child in BONES:  # a pose model squeezes a limb that leaves the frame back into it
        if (margins[[parent, child]][:, cut] < [[bone], [bone / 2]]).any():
            hidden.add(child)
    # A hand on an object is a grip, so only the frame hides one.
    hidden |= {hand for hand, wrist in zip(HANDS, WRISTS, strict=True) if margins[wrist].min() < EDGE * bone}
    for index, (column, row) in enumerate(points.round().clip(0, limits - 1).astype(int).tolist()):
        if not person.covers(row, column) and any(other.covers(row, column) for other in scene.instances):
            hidden.add(index)
    return hidden


def _cut_lengths(instance: Instance, bone: float) -> NDArray[np.float64]:
    """Left, top, right and bottom: for how many bones it lies along that edge of the frame."""
    (height, width), (left, top, right, bottom) = instance.shape, instance.box
    step = bone / 10
    inset = min(int(step), (min(height, width) - 1) // 2)
    rows = np.arange(max(top, 0), min(bottom, height), step).astype(int).tolist()
    columns = np.arange(max(left, 0), min(right, width), step).astype(int).tolist()
    lengths = [
        left <= inset and sum(instance.covers(row, inset) for row in rows),
        top <= inset and sum(instance.covers(inset, column) for column in columns),
        right >= width - inset and sum(instance.covers(row, width - 1 - inset) for row in rows),
        bottom >= height - inset and sum(instance.covers(height - 1 - inset, column) for column in columns),
    ]
    return np.array(lengths) * step / bone
