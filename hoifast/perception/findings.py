"""Which joints and hands of a scene are weak, and which only seem so because they cannot be seen."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import cv2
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
CLEAR_GAIN = 0.1  # in confidence: what the weak part must gain, and what a sound one may not lose
CLEAR_JOINTS = 3  # sound ones, which make a detection a person that can be judged
HALF_HIDDEN = 3  # hidden joints of the limbs, from which on a figure is not whole
EDGE = 0.15  # within this many bones of the frame, something may go on beyond it
CUT = 0.5  # the frame cuts what lies along it for this many bones
HALVED = 0.8  # and from this length on, it cuts more than one limb
TOUCH = 0.4  # a joint within this many bones of an object's contour touches it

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


def gaps(person: Instance, scene: Scene) -> NDArray[np.float64]:
    """[17]: each joint's distance from the scene's object, in bones. It is 0 on the object."""
    joints = np.asarray(person.joints, np.float32)
    if person in scene.objects or not scene.contours:
        return np.full(len(joints), np.inf)
    depths = [
        [cv2.pointPolygonTest(contour.astype(np.float32), joint[:2].tolist(), True) for joint in joints]
        for contour in scene.contours
    ]
    return np.where(joints[:, 2] > 0, np.maximum(-np.max(depths, axis=0), 0) / bone_length(person), np.inf)


def counterpart(instance: Instance, others: Iterable[Instance]) -> Instance | None:
    """Which of `others`, from another image, is in `instance`'s place."""
    match = max(others, key=lambda other: iou(other.box, instance.box), default=None)
    return match if match is not None and iou(match.box, instance.box) > 0.3 else None


def same_person(person: Instance, scene: Scene) -> Instance | None:
    return counterpart(person, scene.people)


def is_clear(person: Instance, scene: Scene) -> bool:
    """Whether several joints are sound. A blur, a stray foot or a false detection gives a repair no hold."""
    return bool((np.asarray(person.joints)[:, 2] > scene.calibration.weak_band[1]).sum() >= CLEAR_JOINTS)


def find(scene: Scene, *, faces: bool = False, min_confidence: float | None = None) -> list[Finding]:
    """The least confident first."""
    low, high = scene.calibration.weak_band
    low = low if min_confidence is None else min_confidence
    parts, found = scene.guidance.parts, []
    for number, person in enumerate(scene.people):
        confidences, hidden = part_rows(person)[:, 2].tolist(), _hidden(person, scene)
        for index, confidence in enumerate(confidences):
            if index in HANDS:
                doubtful, weak = "hands" in parts and 0 < confidence < WEAK_HAND, True
            else:
                doubtful = "body" in parts and confidence <= high and (faces or index not in FACE)
                weak = confidence >= low
            if doubtful:
                state: State = "hidden" if index in hidden else "weak" if weak else "hidden or broken"
                found.append(Finding(number, index, confidence, state))
    return sorted(found, key=lambda each: each.confidence)


def _hidden(person: Instance, scene: Scene) -> set[int]:
    """The parts that may be beyond the frame or behind something else, or that cannot be judged."""
    (height, width), bone = person.shape, bone_length(person)
    limits = np.array([width, height])

    lengths = _cut_lengths(person, bone)
    cut = lengths >= CUT
    whole = lengths.sum() < HALVED and all(_cut_lengths(each, bone).max() < CUT for each in scene.objects)
    if not is_clear(person, scene) or (scene.calibration.whole_figures and not whole):
        return set(range(len(PART_NAMES)))

    points = np.asarray(person.joints)[:, :2]
    margins = np.hstack([points, limits - 1 - points])
    unplaced = np.asarray(person.joints)[:, 2] <= 0  # with no peak, a joint has no place
    hidden = set(np.flatnonzero(unplaced | (margins.min(1) < EDGE * bone)).tolist())
    for parent, child in BONES:  # a pose model squeezes a limb that leaves the frame back into it
        if (margins[[parent, child]][:, cut] < [[bone], [bone / 2]]).any():
            hidden.add(child)
    # A hand on an object is a grip, so only the frame hides one.
    hidden |= {hand for hand, wrist in zip(HANDS, WRISTS, strict=True) if margins[wrist].min() < EDGE * bone}
    for index, (column, row) in enumerate(points.round().clip(0, limits - 1).astype(int).tolist()):
        if not person.covers(row, column) and any(other.covers(row, column) for other in scene.instances):
            hidden.add(index)
    half_hidden = len(hidden - {*FACE, *HANDS}) >= HALF_HIDDEN
    return set(range(len(PART_NAMES))) if half_hidden and scene.calibration.whole_figures else hidden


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
