"""Which joints and hands of a scene are weak, and which only seem so because they cannot be seen."""

import math
from collections.abc import Iterator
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
TOUCH = 0.4  # a joint within this many bones of an object's contour touches it


@dataclass(frozen=True)
class Finding:
    """A joint or a hand of low confidence."""

    person: int  # an index into `Scene.people`
    index: int  # into `PART_NAMES`
    confidence: float
    state: Literal["weak", "hidden", "hidden or broken"]

    @property
    def part(self) -> str:
        return PART_NAMES[self.index]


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
    lengths = [math.dist(joints[a, :2], joints[b, :2]) for a, b in BONES]
    return max(float(np.median(lengths)), 0.4 * math.sqrt(person.area), 1.0)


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
    return np.maximum(-np.max(depths, axis=0), 0) / bone_length(person)


def same_person(person: Instance, scene: Scene) -> Instance | None:
    """Who stands in `person`'s place in another image's scene."""
    match = max(scene.people, key=lambda other: iou(other.box, person.box), default=None)
    return match if match is not None and iou(match.box, person.box) > 0.3 else None


def find(scene: Scene, *, faces: bool = False, min_confidence: float | None = None) -> list[Finding]:
    """The least confident first."""
    low, high = scene.weak_band
    low = low if min_confidence is None else min_confidence
    parts, found = scene.guidance.parts, []
    for number, person in enumerate(scene.people):
        confidences, hidden = part_rows(person)[:, 2].tolist(), set(_hidden(person, scene))
        for index, confidence in enumerate(confidences):
            if index in HANDS:
                if "hands" in parts and 0 < confidence < WEAK_HAND:
                    cut_off = WRISTS[HANDS.index(index)] in set(_out_of_frame(person, high))
                    found.append(Finding(number, index, confidence, "hidden" if cut_off else "weak"))
            elif "body" in parts and confidence <= high and (faces or index not in FACE):
                seen = "weak" if confidence >= low and confidence > 0 else "hidden or broken"
                found.append(Finding(number, index, confidence, "hidden" if index in hidden else seen))  # type: ignore[arg-type]
    return sorted(found, key=lambda each: each.confidence)


def _hidden(person: Instance, scene: Scene) -> Iterator[int]:
    """The joints that are beyond the frame, or behind something else."""
    yield from _out_of_frame(person, scene.weak_band[1])
    height, width = person.shape
    for index, (x, y, _) in enumerate(np.asarray(person.joints)):
        pixel = min(max(round(y), 0), height - 1), min(max(round(x), 0), width - 1)
        if not person.covers(*pixel) and any(other.covers(*pixel) for other in scene.instances):
            yield index


def _out_of_frame(person: Instance, sound: float) -> Iterator[int]:
    height, width = person.shape
    bone = bone_length(person)
    for index, (x, y, _) in enumerate(np.asarray(person.joints)):
        if min(x, y, width - 1 - x, height - 1 - y) < 0.1 * bone:
            yield index
