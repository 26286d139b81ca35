"""From the instances in a picture to what guides the next one: weak joints, contacts and the score."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hoifast.perception.contacts import Points, closest_contacts, contour_points, outer_contours
from hoifast.perception.instances import Instance
from hoifast.perception.naming import is_person, named_labels
from hoifast.perception.parts import is_animal
from hoifast.presets import Guidance, PoseCalibration

REFERENCE_SIDE = 512  # the constants of `Guidance` are lengths in an image of this side


@dataclass(frozen=True, eq=False)
class Scene:
    """What was found in one image, in its pixels."""

    instances: tuple[Instance, ...]  # all that was found, best score first
    people: tuple[Instance, ...]  # all of them, with joints, best score first
    objects: tuple[Instance, ...]  # those that contacts are measured to
    joints: Points  # [J, 3]: x, y, confidence, of all the people
    part_joints: Points  # the same of hands and animals, where `guidance.parts` asks for them
    contours: list[Points]  # closed polygons [n, 2] around the objects
    contacts: Points  # [K, 3]: x, y, distance; each pair is two rows, its joint and then its contour point
    score: float  # the mean confidence of `joints`, or 0 with none
    notes: tuple[str, ...]  # which guidance is skipped, and why
    pose_points: NDArray[np.float32]  # [P, 3]: x, y and weight of each Gaussian in the pose map
    interaction_points: NDArray[np.float32]  # the same for the interaction map
    guidance: Guidance  # the constants that it was read with
    calibration: PoseCalibration  # of the pose model


def describe(
    instances: Sequence[Instance],
    size: tuple[int, int],
    prompt: str,
    guidance: Guidance,
    calibration: PoseCalibration | None = None,
) -> Scene:
    """Reads an image of `size` (H, W). `instances` have passed `box_score`, and the people have joints."""
    ranked = sorted(instances, key=lambda instance: -instance.score)
    people = [instance for instance in ranked if is_person(instance.label)]
    guides = people[:1] if guidance.people == "first" else people
    joints = _joints(people)

    animals = _joints([each for each in ranked if "animal" in guidance.parts and is_animal(each.label)])
    hands = joint_rows(person.hands for person in guides if "hands" in guidance.parts)
    weak = _pose_points(
        joint_rows([_joints(guides if "body" in guidance.parts else []), animals]), hands, guidance
    )

    # With no contacts to go by, the best score decides: `min` keeps the first of equals.
    choices = [_Choice.of(objects, guides, guidance) for objects in _candidates(ranked, prompt, guidance)]
    choice = min(choices, key=lambda each: each.contacts[:, 2].min(initial=math.inf), default=_NOTHING)
    contacts = choice.contacts

    r = math.sqrt(size[0] * size[1]) / REFERENCE_SIDE
    return Scene(
        instances=tuple(ranked),
        people=tuple(people),
        objects=choice.objects,
        joints=joints,
        part_joints=joint_rows([hands, animals]),
        contours=choice.contours,
        contacts=contacts,
        score=float(joints[:, 2].mean()) if people else 0.0,
        notes=_notes(people, weak, choice, guidance),
        pose_points=weak,
        interaction_points=_weighted(contacts, np.maximum(contacts[:, 2] / r, 1) ** -guidance.contact_power),
        guidance=guidance,
        calibration=calibration or PoseCalibration(),
    )


@dataclass(frozen=True, eq=False)
class _Choice:
    """One way to choose the objects, and the contacts that follow."""

    objects: tuple[Instance, ...]
    contours: list[Points]
    contacts: Points

    @classmethod
    def of(cls, objects: Sequence[Instance], guides: Sequence[Instance], guidance: Guidance) -> "_Choice":
        outlines = [outer_contours(instance.mask) for instance in objects]
        points = np.concatenate([contour_points(outline, guidance.contour_points) for outline in outlines])
        joints = _joints([person for person in guides if person not in objects])  # nobody touches themselves
        if guidance.contact_confidence is not None:
            joints = joints[joints[:, 2] > guidance.contact_confidence]
        contours = [contour for outline in outlines for contour in outline]
        return cls(tuple(objects), contours, closest_contacts(joints, points, guidance.contact_pairs))


_NOTHING = _Choice((), [], np.empty((0, 3)))


def _candidates(ranked: Sequence[Instance], prompt: str, guidance: Guidance) -> list[list[Instance]]:
    """The sets of objects to choose among by nearness."""
    subject = next((instance for instance in ranked if is_person(instance.label)), None)
    others = [instance for instance in ranked if instance is not subject and instance.mask.any()]
    things = [instance for instance in others if not is_person(instance.label)]
    if guidance.objects == "all":
        return [things] if things else []
    for labels in named_labels(prompt, (instance.label for instance in others)):
        if named := [[instance] for instance in others if instance.label in labels]:
            return named
    return [[instance] for instance in things or others]


def _joints(people: Sequence[Instance]) -> Points:
    return joint_rows(person.joints for person in people)


def joint_rows(arrays: Iterable[NDArray[np.floating] | None]) -> Points:
    return np.concatenate([np.empty((0, 3)), *(np.reshape(a, (-1, 3)) for a in arrays if a is not None)])


def _pose_points(joints: Points, hands: Points, guidance: Guidance) -> NDArray[np.float32]:
    """Weak joints weigh confidence⁻², and those of hands 1. With no positive peak a joint has no place."""
    low, high = guidance.confidence_band
    joints = joints[(low <= joints[:, 2]) & (joints[:, 2] <= high)]
    hands = hands[(hands[:, 2] > 0) & (hands[:, 2] <= guidance.hand_confidence)]
    return np.concatenate([_weighted(joints, joints[:, 2] ** -2), _weighted(hands, np.ones(len(hands)))])


def _weighted(points: Points, weights: Points) -> NDArray[np.float32]:
    return np.column_stack([points[:, :2], weights]).astype(np.float32)


def _notes(
    people: Sequence[Instance], weak: NDArray[np.float32], choice: _Choice, guidance: Guidance
) -> tuple[str, ...]:
    if not people:
        skipped = "interaction guidance is" if len(weak) else "pose and interaction guidance are"
        return (f"No person was found, so {skipped} skipped.",)
    notes = []
    if not len(weak):
        low, high = guidance.confidence_band
        notes.append(f"No joint has a confidence from {low:g} to {high:g}, so pose guidance is skipped.")
    if not choice.objects:
        notes.append("No object was found, so interaction guidance is skipped.")
    elif not len(choice.contacts):
        notes.append(
            f"No joint that could touch the {choice.objects[0].label} has a confidence over "
            f"{guidance.contact_confidence:g}, so interaction guidance is skipped."
        )
    return tuple(notes)
