import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hoifast.perception.instances import Instance
from hoifast.perception.scene import describe
from hoifast.presets import PRESETS, Guidance
from tests.support.scenes import fixed_instances, rectangle

SIZE = (128, 512)  # r = 1/2
STANDARD, RELEASED = PRESETS["standard"], PRESETS["released"]


def person(*joints, score=0.9, box=(0, 0, 20, 100)):
    """Joints that are not given are sound, and at the box's corner."""
    rest = [(*box[:2], 0.9)] * (17 - len(joints))
    return rectangle("person", box, SIZE, score, np.array([*joints, *rest], float))


def thing(label, left, score=0.9):
    return rectangle(label, (left, 40, left + 17, 57), SIZE, score)  # a perimeter of 64: a point a pixel


def test_pose_points_are_the_joints_in_the_band_weighted_by_confidence():
    confidences = [-0.2, 0.39, 0.4, 0.5, 0.7, 0.71, 1.3]
    first = person(*[(i, 2 * i, each) for i, each in enumerate(confidences)])
    second = person((9, 9, 0.625), score=0.8)
    expected = [[2, 4, 6.25], [3, 6, 4], [4, 8, 1 / 0.49], [9, 9, 2.56]]
    for guidance, count in ((STANDARD, 4), (RELEASED, 3)):
        scene = describe([second, first], SIZE, "", guidance)
        np.testing.assert_allclose(scene.pose_points, expected[:count], rtol=1e-6)
        assert scene.pose_points.dtype == np.float32
        assert scene.people == (first, second)
        assert scene.score == pytest.approx((sum(confidences) + 0.625 + 26 * 0.9) / 34)
    narrow = describe([first], SIZE, "", Guidance(confidence_band=(0.45, 0.6)))
    assert narrow.pose_points.tolist() == [[3, 6, 4]]


def test_standard_contacts_weigh_their_inverse_squared_distance():
    reaching = person((97, 45, 0.8), (100, 50, 0.3))  # the second is on the contour, but not confident
    scene = describe([reaching, thing("cup", 100)], SIZE, "", Guidance(contact_pairs=3))
    d = 10**0.5
    expected = [[97, 45, 3], [100, 45, 3], [97, 45, d], [100, 44, d], [97, 45, d], [100, 46, d]]
    np.testing.assert_allclose(scene.contacts, expected)
    np.testing.assert_allclose(scene.interaction_points[:, :2], scene.contacts[:, :2])
    np.testing.assert_allclose(scene.interaction_points[:, 2], [1 / 36] * 2 + [1 / 40] * 4, rtol=1e-6)


def test_released_contacts_use_every_joint_of_the_first_person_and_every_objects_vertices():
    first = person((100, 40, -1), (197, 36, 0.1), (216, 58, 0.9), (108, 40, 0.9))
    bystander = person((116, 56, 0.9), score=0.8)
    scene = describe([bystander, first, thing("cup", 100), thing("dog", 200)], SIZE, "a cup", RELEASED)
    assert [instance.label for instance in scene.objects] == ["cup", "dog"]
    assert scene.contacts[1::2].tolist() == [[100, 40, 0], [216, 56, 2], [200, 40, 5]]
    np.testing.assert_allclose(scene.interaction_points[::2, 2], [1, 1 / 4, 1 / 10])


@pytest.mark.parametrize(("prompt", "left"), [("riding a horse", 200), ("riding a camel", 100), ("", 100)])
def test_the_object_is_the_nearest_named_else_the_nearest(prompt, left):
    things = [thing("horse", 300, 0.99), thing("horse", 200, 0.6), thing("dog", 100, 0.7)]
    (chosen,) = describe([person(), *things], SIZE, prompt, STANDARD).objects
    assert chosen.box[0] == left


@pytest.mark.parametrize(
    ("prompt", "things", "label"),
    [
        ("a person hugging a person", [thing("bench", 60)], "person"),
        ("a person resting", [thing("bench", 400)], "bench"),
        ("a person resting", [], "person"),
    ],
)
def test_between_two_people_the_object_is_the_other(prompt, things, label):
    other = person(score=0.8, box=(100, 40, 117, 57))  # its joints lie on its own contour
    scene = describe([other, person((96, 45, 0.8)), *things], SIZE, prompt, STANDARD)
    assert [instance.label for instance in scene.objects] == [label]
    if label == "person":
        assert scene.objects == (other,)
        assert scene.contacts[:2].tolist() == [[96, 45, 4], [100, 45, 4]]


@pytest.mark.parametrize(
    ("instances", "starts"),
    [
        ([], ["No person"]),
        ([thing("cup", 100)], ["No person"]),
        ([person()], ["No joint has a confidence from 0.4 to 0.7", "No object"]),
        ([person((1, 1, 0.5)), rectangle("cup", (0, 0, 0, 0), SIZE)], ["No object"]),
        (
            [person(*[(1, 1, 0.1)] * 17), thing("cup", 100)],
            ["No joint has", "No joint that could touch the cup"],
        ),
        ([person((1, 1, 0.5)), thing("cup", 100)], []),
    ],
)
def test_notes_say_what_is_skipped(instances, starts):
    scene = describe(instances, SIZE, "a person and a cup", STANDARD)
    assert [note[: len(start)] for note, start in zip(scene.notes, starts, strict=True)] == starts
    assert any("pose" in note for note in scene.notes) == (len(scene.pose_points) == 0)
    assert any("interaction" in note for note in scene.notes) == (len(scene.interaction_points) == 0)
    assert (scene.score == 0) == (not scene.people)


@given(st.integers(0, 2**32), st.lists(st.sampled_from(["person", "horse", "cup"]), max_size=5))
@pytest.mark.parametrize("preset", PRESETS)
def test_any_scene_gives_finite_positive_weights(preset, seed, labels):
    rng = np.random.default_rng(seed)
    instances = [
        Instance(
            label,
            rng.random(),
            (0, 0, 16, 16),
            rng.random((16, 16)) < rng.choice([0, 0.005, 0.5, 1]),
            np.column_stack([rng.integers(-4, 20, (17, 2)), rng.uniform(-1, 2, 17)]),
        )
        for label in labels
    ]
    scene = describe(instances, (16, 16), "a person riding a horse", PRESETS[preset])
    assert len(scene.joints) == 17 * labels.count("person")
    for points in (scene.pose_points, scene.interaction_points):
        assert points.shape[1] == 3 and np.isfinite(points).all() and (points[:, 2] > 0).all()


@pytest.mark.parametrize("size", [(64, 64), (72, 104), (128, 128), (512, 512), (776, 520)])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_fixed_scene_keeps_both_masks_at_the_highest_threshold(preset, size):
    scene = describe(fixed_instances(*size), size, "", PRESETS[preset])
    y, x = np.indices(size)
    for points, variance in ((scene.pose_points, 2000), (scene.interaction_points, 1000)):
        spread = 2 * variance * size[0] * size[1] / 512**2
        attention = sum(w * np.exp(-((x - px) ** 2 + (y - py) ** 2) / spread) for px, py, w in points)
        assert attention[::8, ::8].max() > 0.6 * 1.6 * attention.max()
