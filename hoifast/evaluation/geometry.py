"""What the pose metrics need of one scene, as a record of fixed size. What was not found is NaN."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from hoifast.boxes import union
from hoifast.perception.contacts import Points
from hoifast.perception.instances import Instance
from hoifast.perception.naming import named_labels
from hoifast.perception.parts import ARM_CONFIDENCE, WRISTS, arms_in_view, hand_boxes, is_animal
from hoifast.perception.scene import Scene, joint_rows

HIPS, NECK, WRIST = [11, 12], [3], [0]  # among COCO's body joints, AP-10K's, and a hand's

RECORD = np.dtype(
    [
        ("person_found", "f4"),
        ("object_found", "f4"),
        ("pcs_body", "f4"),
        ("pcs_hand", "f4"),
        ("pdd_body", "f4", (17, 2)),
        ("pdd_hand", "f4", (len(WRISTS), 20, 2)),  # an origin is always 0, so it is left out
        ("pdd_animal", "f4", (16, 2)),
        ("pdd_pair", "f4", (2, 17, 2)),
        ("hodd_body", "f4"),
        ("hodd_hand", "f4"),
        ("boxes", "f4", (2, 4)),  # of the subject and the object, in widths and heights of the image
    ]
)


def measure(scene: Scene, size: tuple[int, int], object: str | None) -> NDArray[np.void]:
    """`object` is the one that the image should show. With None, the one nearest a person counts."""
    record = np.full(RECORD.itemsize // 4, np.nan, "f4").view(RECORD).reshape(())
    thing = next((each for each in scene.objects if object is None or _is_named(each, object)), None)
    hands = joint_rows([person.hands for person in scene.people])
    record["person_found"], record["object_found"] = bool(scene.people), thing is not None
    record["pcs_body"], record["pcs_hand"] = scene.score, hands[:, 2].mean() if len(hands) else 0
    if thing is not None and thing.joints is not None and is_animal(thing.label):
        record["pdd_animal"] = np.delete(normalise(joint_rows([thing.joints]), thing.box, NECK), NECK, axis=0)

    people, contours = [each for each in scene.people if each is not thing], scene.contours if thing else []
    if not people:
        return record
    # The subject is whoever is nearest the object. Among equals, `argmin` takes the best-scoring.
    gaps = [least_distance(joint_rows([person.joints]), contours, ARM_CONFIDENCE) for person in people]
    nearest = int(np.nan_to_num(gaps, nan=math.inf).argmin())
    subject = people[nearest]
    joints, side = joint_rows([subject.joints]), math.sqrt(size[0] * size[1])
    record["pdd_body"], record["hodd_body"] = normalise(joints, subject.box, HIPS), gaps[nearest] / side
    if thing is not None:
        record["boxes"] = np.divide([subject.box, thing.box], [*size, *size])
    if subject.hands is not None:
        record["hodd_hand"] = least_distance(joint_rows([subject.hands]), contours, 0) / side
        arms = np.flatnonzero(arms_in_view(joints))
        for arm, hand, box in zip(arms, subject.hands, hand_boxes(joints), strict=False):
            record["pdd_hand"][arm] = normalise(hand, box, WRIST)[1:]
    if thing is not None and thing.joints is not None:
        both = normalise(joint_rows([joints, thing.joints]), union(subject.box, thing.box), HIPS)
        record["pdd_pair"] = both.reshape(2, -1, 2)
    return record


def normalise(joints: Points, box: Sequence[float], origin: list[int]) -> Points:
    """[K, 2]: from the mean of the `origin` joints, in widths and heights of `box`."""
    places = np.where(joints[:, 2:] > 0, joints[:, :2], np.nan)  # with no peak a joint has no place
    return (places - places[origin].mean(axis=0)) / np.maximum(np.subtract(box[2:], box[:2]), 1)


def least_distance(joints: Points, contours: Sequence[Points], confidence: float) -> float:
    """In pixels, from any joint over `confidence` to any edge of the contours."""
    places = joints[joints[:, 2] > confidence, :2].tolist()
    outlines = [each.astype(np.float32) for each in contours]
    signed = (cv2.pointPolygonTest(each, place, measureDist=True) for each in outlines for place in places)
    return min(map(abs, signed), default=math.nan)


def _is_named(instance: Instance, object: str) -> bool:
    """If the named object is missing, a scene holds the nearest thing instead, which must not count."""
    named = named_labels(detection_prompt(object), [instance.label])
    return any(instance.label in labels for labels in named)


def detection_prompt(object: str | None) -> str:
    return f"a person with a {object}" if object else ""
