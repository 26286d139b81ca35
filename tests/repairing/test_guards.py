"""What the guards let pass, on scenes that are given outright."""

import numpy as np
import pytest

from hoifast import Instance, Region
from hoifast.perception.scene import describe
from hoifast.presets import Guidance
from hoifast.repairing.guards import is_recoloured, what_is_cut_into, what_is_lost
from tests.repairing.figures import JOINTS, SHIRT, SIDE, figure

ARM = Region("arm", (150, 60, 290, 140))


def thing(label, box, confidence=0.9):
    mask = np.zeros((SIDE, SIDE), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    joints = np.c_[JOINTS, np.full(17, confidence)] if label == "person" else None
    return Instance(label, 0.9, box, mask, joints)


def scene(*things):
    return describe(things, (SIDE, SIDE), "", Guidance())


PERSON, BALL = thing("person", (116, 44, 184, 256)), thing("ball", (240, 80, 280, 120))


@pytest.mark.parametrize(
    "other", [thing("person", (0, 200, 60, 300)), thing("ball", (0, 0, 40, 40))], ids=lambda each: each.label
)
def test_what_comes_and_goes_outside_the_region_is_the_detectors_noise(other):
    assert what_is_lost(ARM, scene(PERSON), scene(PERSON, other)) is None
    assert what_is_lost(ARM, scene(PERSON, other), scene(PERSON)) is None


@pytest.mark.parametrize(
    ("left", "marked", "lost"),
    [(230, True, None), (260, True, "loses the ball"), (230, False, "loses the ball")],
)
def test_only_what_is_marked_whole_may_go(left, marked, lost):
    region = Region("spot", (left, 60, 290, 140), marked=marked)
    assert what_is_lost(region, scene(PERSON, BALL), scene(PERSON)) == lost


def test_a_thing_that_becomes_another_is_lost():
    assert what_is_lost(ARM, scene(PERSON, BALL), scene(PERSON, thing("cup", BALL.box))) == "loses the ball"


def test_a_loose_limb_that_was_taken_for_a_person_may_go():
    before = scene(PERSON, thing("person", (184, 80, 240, 120), confidence=0.1))
    after = scene(thing("person", (116, 44, 240, 256)))
    assert what_is_lost(ARM, before, after) is None
    assert what_is_cut_into(ARM, PERSON, before, after, may_cover=False) is None


def test_an_outline_may_jitter():
    after = scene(PERSON, thing("ball", (243, 80, 280, 120)))
    assert what_is_cut_into(ARM, PERSON, scene(PERSON, BALL), after, may_cover=False) is None


def test_the_person_may_lose_a_spare_limb_after_another_was_repaired():
    before = scene(thing("person", (116, 44, 200, 256)))
    assert what_is_cut_into(ARM, PERSON, before, scene(PERSON), may_cover=False) is None


@pytest.mark.parametrize(
    "change",
    [{"shirt": (20, 0, 160)}, {"shapes": [((124, 88, 156, 147), "tan")]}],
    ids=["a slight shade", "an arm in front"],
)
def test_the_clothes_are_not_recoloured_by(change):
    assert not is_recoloured(PERSON, figure(), figure(**change))


def test_a_narrow_garment_keeps_its_colour_whatever_happens_beside_it():
    narrow = figure(shirt="white", shapes=[((131, 90, 149, 145), SHIRT)])
    assert not is_recoloured(PERSON, figure(), narrow)


def test_the_colour_is_that_of_the_garment_and_not_of_its_zip():
    before, after = (figure(shirt=each, shapes=[((138, 84, 142, 175), "white")]) for each in (SHIRT, "red"))
    assert is_recoloured(PERSON, before, after)


def test_a_trunk_beyond_the_frame_has_no_colour_to_lose():
    assert not is_recoloured(PERSON, *(figure(shirt=each).crop((0, 0, 60, 60)) for each in (SHIRT, "red")))
