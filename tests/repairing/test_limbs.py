"""What a limb's region covers, and what it leaves."""

import numpy as np
import pytest

from hoifast import Instance
from hoifast.perception.findings import LIMBS
from hoifast.repairing.limbs import Capsule, draw, limb_capsules
from tests.repairing.figures import JOINTS, LEFT_WRIST, SIDE

POSE = np.c_[JOINTS, np.full(17, 0.9)]


def left_arm_covers(point, *, flesh=(0, 0, 0, 0), views=(POSE,)):
    """`flesh` is the box that the person's mask fills."""
    mask = np.zeros((SIDE, SIDE), bool)
    mask[flesh[1] : flesh[3], flesh[0] : flesh[2]] = True
    person = Instance("person", 0.9, (0, 0, SIDE, SIDE), mask, views[0])
    return any(each.holds(np.array(point)) for each in limb_capsules(person, LIMBS[0], np.array(views)))


def with_wrist(*row):
    pose = POSE.copy()
    pose[LEFT_WRIST] = row
    return pose


def test_both_bones_are_covered_wherever_a_view_puts_them():
    assert left_arm_covers((150, 100)) and not left_arm_covers((200, 160))
    assert left_arm_covers((200, 160), views=(POSE, with_wrist(200, 140, 0.9)))


def test_a_joint_with_no_confidence_has_no_place():
    assert not left_arm_covers((10, 10), views=(with_wrist(0, 0, 0),))


def test_a_spare_limb_is_covered_with_a_margin():
    assert left_arm_covers((218, 45), flesh=(195, 35, 205, 55))


@pytest.mark.parametrize(
    "flesh",
    [(90, 92, 102, 108), (130, 34, 150, 50), (130, 150, 150, 164), (232, 20, 252, 36), (290, 90, 310, 110)],
    ids=["the other arm", "the head", "the trunk", "just out of reach", "far off"],
)
def test_a_limb_does_not_take_in(flesh):
    assert not left_arm_covers(np.reshape(flesh, (2, 2)).mean(0), flesh=flesh)


def test_nothing_is_looked_for_beyond_the_frame():
    assert not left_arm_covers((0, 0), views=(np.add(POSE, [100, 0, 0]),))


def test_a_joint_far_beyond_the_frame_can_be_drawn():
    box, _ = draw([Capsule(np.array([10, 10]), np.array([1e12, 10]), 4)], [], (64, 64))
    assert box[2] == 64
