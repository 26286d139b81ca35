from dataclasses import replace

import numpy as np
import pytest

from hoifast.perception.findings import bone_length, find, score_with_hands
from hoifast.perception.scene import describe
from hoifast.presets import Guidance, PoseCalibration
from tests.support.scenes import POSE, rectangle

SIZE = 256, 256
KNEE, ANKLE, NOSE = 13, 15, 0


def person(confidences=(), box=(16, 16, 140, 240), shift=0):
    joints = POSE * [32, 32, 0] + [0, shift, 0.9]
    for index, confidence in dict(confidences).items():
        joints[index, 2] = confidence
    return rectangle("person", box, SIZE, 0.99, joints)


def states(*instances, calibration=None, guidance=None, **options):
    scene = describe(instances, SIZE, "", guidance or Guidance(), calibration)
    return {each.part: each.state for each in find(scene, **options)}


def test_the_pose_models_band_parts_sound_weak_and_doubtful_joints():
    limping = person({KNEE: 0.55, ANKLE: 0.2, 7: 0.75})
    assert states(limping) == {"left knee": "weak", "left ankle": "hidden or broken"}
    wider = PoseCalibration(weak_band=(0, 0.8))
    assert states(limping, calibration=wider) == dict.fromkeys(
        ["left knee", "left ankle", "left elbow"], "weak"
    )


def test_a_joint_with_no_peak_is_hidden_and_gives_the_body_no_scale():
    legless = person({11: 0, 12: 0, KNEE: -0.1, 14: 0, ANKLE: -0.1, 16: 0})
    legless.joints[[KNEE, 14], :2] = -5000
    assert set(states(legless).values()) == {"hidden"}
    assert bone_length(legless) == pytest.approx(bone_length(person()), rel=0.2)


def test_a_face_counts_only_when_asked_for():
    assert states(person({NOSE: 0.5})) == {}
    assert states(person({NOSE: 0.5}), faces=True) == {"nose": "weak"}


def test_a_joint_behind_another_instance_is_hidden():
    suitcase, upper = rectangle("suitcase", (60, 170, 120, 200), SIZE), person({KNEE: 0.5})
    assert states(upper, suitcase) == {"left knee": "weak"}, "the person is in front"
    assert states(replace(upper, mask=upper.mask & ~suitcase.mask), suitcase) == {"left knee": "hidden"}


def test_a_limb_that_leaves_the_frame_is_hidden_and_the_arms_still_count():
    cut = person({ANKLE: 0.5, 7: 0.5}, box=(16, 30, 140, 256), shift=18)
    assert states(cut) == {"left ankle": "hidden", "left elbow": "weak"}
    assert set(states(cut, calibration=PoseCalibration(whole_figures=True)).values()) == {"hidden"}


def test_a_person_with_no_sound_joint_is_left_alone():
    assert set(states(person(dict.fromkeys(range(17), 0.25))).values()) == {"hidden"}


def test_hands_count_where_they_are_looked_for():
    body = person()
    hand = np.tile([*body.joints[10, :2], 0.3], (1, 21, 1))
    body, hands = replace(body, hands=hand), Guidance(parts=("body", "hands"))
    assert states(body) == {}
    assert states(body, guidance=hands) == {"right hand": "weak"}
    assert score_with_hands(describe([body], SIZE, "", hands)) == pytest.approx((17 * 0.9 + 0.3) / 19)
