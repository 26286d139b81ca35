from dataclasses import replace

import numpy as np
import pytest

from hoifast.evaluation.geometry import detection_prompt, measure
from hoifast.perception.scene import describe
from hoifast.presets import Guidance
from tests.support.scenes import rectangle

SIZE = (100, 400)  # its side is √(100·400) = 200


def person(x, score=0.9, confidence=0.8):
    """In a box of 40×80 from `x`. The joints are at its centre, but for the nose and the left arm."""
    joints = np.tile([x + 20.0, 50, confidence], (17, 1))
    joints[[0, 7, 9, 11, 12], :2] = [[x + 20, 10], [x + 30, 40], [x + 40, 40], [x + 16, 50], [x + 24, 50]]
    joints[10, 2] = 0.1  # the right wrist is out of view
    return rectangle("person", (x, 10, x + 40, 90), SIZE, score, joints)


def measured(instances, object):
    return measure(describe(instances, SIZE, detection_prompt(object), Guidance()), SIZE, object)


def test_a_person_and_a_horse_by_hand():
    hand = np.tile([143.0, 40, 0.3], (1, 21, 1))
    hand[0, 0, :2] = 140, 40
    animal = np.tile([200.0, 70, 0.5], (17, 1))
    animal[3, :2] = 175, 40
    horse = rectangle("horse", (150, 30, 250, 90), SIZE, joints=animal)
    record = measured([replace(person(100), hands=hand), horse], "horse")

    assert record["pcs_body"] == pytest.approx((16 * 0.8 + 0.1) / 17)
    assert record["pcs_hand"] == pytest.approx(0.3)
    np.testing.assert_allclose(record["pdd_body"][[0, 9, 11]], [[0, -0.5], [0.5, -0.125], [-0.1, 0]])
    np.testing.assert_allclose(record["pdd_hand"][0], [[3 / 12, 0]] * 20)  # its box is 1.2 forearms of 10
    assert np.isnan(record["pdd_hand"][1]).all()
    np.testing.assert_allclose(record["pdd_animal"], [[0.25, 0.5]] * 16)
    np.testing.assert_allclose(record["pdd_pair"][1, 0], [80 / 150, 20 / 80])
    # The wrist faces the middle of an edge, far from any of its vertices.
    assert (record["hodd_body"], record["hodd_hand"]) == pytest.approx((10 / 200, 7 / 200))


def test_the_subject_is_the_person_nearest_the_object():
    ball = rectangle("sports ball", (345, 30, 365, 50), SIZE)
    record = measured([person(0, 0.99, 1.0), person(300, 0.6, 0.5), ball], "sports ball")
    assert record["hodd_body"] == pytest.approx(5 / 200)
    assert record["pcs_body"] == pytest.approx((16 * 1.5 + 0.2) / 34)


def test_between_two_people_the_other_is_the_object():
    record = measured([person(100, 0.99), person(160)], "person")
    assert record["hodd_body"] == pytest.approx(20 / 200)
    np.testing.assert_allclose(record["pdd_pair"][:, 0], [[0, -0.5], [0.6, -0.5]])
    assert not measured([person(100)], "person")["object_found"]


def test_another_object_counts_only_without_a_category():
    scene = [person(100), rectangle("dog", (150, 30, 250, 90), SIZE)]
    for object in "horse", "hot dog":
        record = measured(scene, object)
        assert not record["object_found"] and np.isnan(record["hodd_body"])
    assert measured(scene, None)["hodd_body"] == pytest.approx(10 / 200)


def test_an_image_with_no_person_scores_zero():
    record = measured([rectangle("horse", (150, 30, 250, 90), SIZE)], "horse")
    assert [record[name] for name in ("person_found", "object_found", "pcs_body", "pcs_hand")] == [0, 1, 0, 0]
    assert np.isnan(record["pdd_body"]).all() and np.isnan(record["hodd_body"])
