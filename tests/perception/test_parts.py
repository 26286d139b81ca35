from dataclasses import replace

import numpy as np
import pytest
import torch

from hoifast.errors import InputError
from hoifast.perception.parts import hand_boxes
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.scene import describe
from hoifast.presets import Guidance
from tests.perception import toys
from tests.support.scenes import FixedDetector, fixed_instances

PERSON, HORSE = fixed_instances(64, 64)


def test_a_hand_lies_beyond_its_wrist_unless_the_arm_is_out_of_view():
    joints = np.zeros((17, 3))
    joints[[7, 9]] = [10, 10, 0.9], [28, 34, 0.5]  # a left forearm of length 30
    joints[[8, 10]] = [50, 10, 0.9], [50, 40, 0.2]
    np.testing.assert_allclose(hand_boxes(joints), [[34 - 18, 42 - 18, 34 + 18, 42 + 18]])


@pytest.mark.parametrize(
    ("parts", "weights"),
    [
        (["body"], [0.65**-2, 0.45**-2]),
        (["hands"], [1, 1]),
        (["animal"], [4]),
        (["body", "hands", "animal"], [0.65**-2, 0.45**-2, 4, 1, 1]),
    ],
)
def test_each_part_has_its_own_band_and_weights(parts, weights):
    hands, legs = np.full((1, 21, 3), 0.9), np.full((17, 3), 0.9)
    hands[0, :4, 2] = 0.7, 0.05, 0.71, -0.1
    legs[:2, 2] = 0.5, 0.3
    instances = [replace(PERSON, hands=hands), replace(HORSE, joints=legs)]
    scene = describe(instances, (64, 64), "", Guidance(parts=parts))
    np.testing.assert_allclose(scene.pose_points[:, 2], weights, rtol=1e-6)
    assert scene.score == pytest.approx(PERSON.joints[:, 2].mean())


def test_the_models_look_at_hands_and_animals_only_where_asked(tmp_path, pose_file):
    hand_file = toys.export(toys.Brightest(21), tmp_path / "hand.onnx", size=(64, 64))
    red = [(33, 34), (7, 36), (52, 50)]  # by each wrist, and on the horse
    image = toys.painted((64, 64), *(("person", x, y, x + 1, y + 1) for x, y in red[:2]))
    other = toys.painted((64, 64), ("person", *red[2], red[2][0] + 1, red[2][1] + 1))
    perceiver = Perceiver("cpu", FixedDetector(), hand_model=hand_file, animal_model=pose_file)
    guidances = [Guidance(parts=parts) for parts in (["hands"], ["body"], ["animal"])]
    hands, body, animal = perceiver.detect_scenes(torch.stack([image, image, other]), [""] * 3, guidances)
    np.testing.assert_allclose(hands.part_joints[:, :2], np.repeat(red[:2], 21, 0), atol=0.5)
    np.testing.assert_allclose(animal.part_joints[:, :2], [red[2]] * 17, atol=0.5)
    assert len(body.part_joints) == 0


def test_a_body_model_is_no_hand_model(segmenter_file, pose_file):
    with pytest.raises(InputError, match=r"21 joints.*`hand_model`"):
        Perceiver("cpu", segmenter_file, pose_file, hand_model=pose_file).load(["hands"])
