import numpy as np
import pytest

from hoifast.perception.instances import Instance
from hoifast.perception.scene import describe
from hoifast.presets import Guidance
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import box_of, render
from tools.mini.study import Reading, mean_interval, report, share_interval

RIDE_BICYCLE = INTERACTIONS[0]


def test_the_intervals_are_student_s_and_wilson_s():
    assert mean_interval([1, 2, 3, np.nan, 4, 5], 2) == "+3.00 [+1.04, +4.96]"  # 3 ± 2.776·√(2.5/5)
    assert share_interval([True] * 8 + [False] * 2) == "8/10 = 80.0% [49.0%, 94.3%]"


@pytest.mark.parametrize(
    ("label", "shift", "beside"), [("bicycle", 0, True), ("horse", 0, False), ("bicycle", 200, False)]
)
def test_only_the_prompted_object_near_a_joint_counts(label, shift, beside):
    truth = render(0, RIDE_BICYCLE)
    joints = np.column_stack([truth.joints[:, :2] + shift, np.full(17, 0.9)])
    instances = [
        Instance("person", 1, box_of(truth.person_mask), truth.person_mask, joints),
        Instance(label, 1, box_of(truth.object_mask), truth.object_mask),
    ]
    reading = Reading.of(describe(instances, (128, 128), RIDE_BICYCLE.captions[0], Guidance()), RIDE_BICYCLE)
    assert reading.beside == beside
    assert np.isnan(reading.distance) == (label != "bicycle")


def test_changes_are_paired_by_seed_and_count_the_losses():
    def arm(gain, distances):
        return [
            Reading(level + gain, d, True, level < 0.7) for level, d in zip(levels, distances, strict=True)
        ]

    levels = (0.2, 0.5, 0.9)
    arms = {"draft": arm(0, (1, 5, 9)), "standard": arm(0.05, (0, 4, np.nan))}
    text = report(arms | {"released": arm(-0.1, (1, 5, 9)), "control": arm(-0.02, (1, 5, 9))})
    assert "| standard − draft | +0.0500 [+0.0500, +0.0500] | 3 | -1.000 [-1.000, -1.000] | 3, 2 |" in text
    assert "| released − control | -0.0800 [-0.0800, -0.0800] | 0 | +0.000 [+0.000, +0.000] | 2, 2 |" in text
