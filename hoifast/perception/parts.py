"""The things that have a pose: bodies, hands and animals."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hoifast.perception.naming import words
from hoifast.presets import PartName


@dataclass(frozen=True)
class Part:
    joints: int
    option: str  # through which a user gives another model
    export: str  # the name of its RTMPose-m export
    sha256: str  # of the ONNX file in that archive


BODY_JOINTS = 17  # COCO's, in its order. AP-10K gives an animal as many
PARTS: dict[PartName, Part] = {
    "body": Part(
        BODY_JOINTS,
        "pose_model",
        "rtmpose-m_simcc-body7_pt-body7_420e-256x192-e48f03d0_20230504",
        "5c0a4bf67953e6d2ac43ce15e77dc9d5d354ae18430a47d2c5963a7bc5683e3c",
    ),
    "hands": Part(
        21,
        "hand_model",
        "rtmpose-m_simcc-hand5_pt-aic-coco_210e-256x256-74fb594_20230320",
        "39e858936bca0f94c09847d4e70b68a51d6c0adac61f36b457fcadb54621cd29",
    ),
    "animal": Part(
        17,
        "animal_model",
        "rtmpose-m_simcc-ap10k_pt-aic-coco_210e-256x256-7a041aa1_20230206",
        "1cfd1c86e0d9e5d5f95178bcd95ee9a4e8386a624cd3c57519f27ff58cac7f28",
    ),
}

# COCO's mammals. The animal model was trained on mammals, so it has no joints for a bird.
ANIMALS = {"bear", "cat", "cow", "dog", "elephant", "giraffe", "horse", "sheep", "zebra"}
ELBOWS, WRISTS = [7, 8], [9, 10]
ARM_CONFIDENCE = 0.3  # under this an arm is out of view, and has no hand to look for


def is_animal(label: str) -> bool:
    return " ".join(words(label)) in ANIMALS


def arms_in_view(joints: NDArray[np.floating]) -> NDArray[np.bool_]:
    """[2]: the left, then the right."""
    return np.minimum(joints[ELBOWS, 2], joints[WRISTS, 2]) > ARM_CONFIDENCE


def hand_boxes(joints: NDArray[np.floating]) -> NDArray[np.floating]:
    """[0 to 2, 4]: a square 1.2 forearms wide, a third of a forearm beyond each wrist that is in view."""
    elbows, wrists = joints[ELBOWS], joints[WRISTS]
    forearms = wrists[:, :2] - elbows[:, :2]
    centres, reach = wrists[:, :2] + forearms / 3, 0.6 * np.linalg.norm(forearms, axis=1, keepdims=True)
    return np.hstack([centres - reach, centres + reach])[arms_in_view(joints)]
