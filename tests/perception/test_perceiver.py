from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from hoifast.errors import InputError
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.pose import PoseModel
from hoifast.presets import Guidance
from tests.perception import toys
from tests.support.scenes import FixedDetector, fixed_instances

BLANK = torch.zeros(1, 3, 64, 64, dtype=torch.uint8)
PERSON, HORSE = fixed_instances(64, 64)


@pytest.fixture
def junk(tmp_path):
    (tmp_path / "junk.onnx").write_text("not a model")
    return tmp_path / "junk.onnx"


def test_models_given_as_files_yield_scenes(segmenter_file, pose_file):
    things = [("horse", 60, 60, 120, 100), ("ball", 4, 4, 16, 16)]
    images = [toys.painted((128, 128), *things, ("person", x, 30, x + 10, 70)) for x in (20, 40)]
    images.insert(1, toys.painted((128, 128), *things))
    perceiver = Perceiver("cpu", str(segmenter_file), str(pose_file))
    first, empty, last = perceiver.detect_scenes(
        torch.stack(images), ["a horse", "", "a football"], [Guidance()] * 3
    )
    assert [scene.objects[0].label for scene in (first, last)] == ["horse", "ball"]
    np.testing.assert_allclose([first.joints[0, :2], last.joints[0, :2]], [[20, 30], [40, 30]], atol=1)
    assert first.score == pytest.approx((255 - 123.675) / 58.395 / 4)
    assert (empty.people, empty.score) == ((), 0)


def test_only_people_without_joints_go_to_the_pose_model_in_one_run():
    batches = []

    def network(crops):
        batches.append(len(crops))
        return toys.Brightest()(crops)

    bare = replace(PERSON, joints=None, score=0.7)
    found = [[PERSON, bare, HORSE], [bare], [bare]]
    perceiver = Perceiver("cpu", lambda images: found, PoseModel(network, (64, 48)))
    guidances = [Guidance(box_score=score) for score in (0.5, 0.7, 0.71)]
    scenes = perceiver.detect_scenes(BLANK.expand(3, -1, -1, -1), [""] * 3, guidances)
    assert batches == [2]
    assert [len(scene.joints) for scene in scenes] == [34, 17, 0]
    assert scenes[0].people[0] is PERSON
    assert found[1] == [bare], "the detector's own lists should be left alone"


def test_models_download_before_the_engine_is_taken_and_load_while_it_is_held(monkeypatch):
    events = []
    for name in "fetch_weights", "fetch_model":
        monkeypatch.setattr(f"hoifast.perception.perceiver.{name}", lambda *_: events.append("download"))
    for name in "MaskRCNN", "PoseModel.load":
        monkeypatch.setattr(f"hoifast.perception.perceiver.{name}", lambda *_, **__: events.append("load"))

    @contextmanager
    def turn():
        events.append("[")
        yield
        events.append("]")

    Perceiver("cpu").load(["hands"], turn)
    assert events == ["download", "[", "load", "]"] * 3


def test_nothing_loads_before_it_is_needed(junk, segmenter_file):
    for perceiver in (Perceiver("cpu", junk, junk), Perceiver("cpu", segmenter_file, junk)):
        with pytest.raises(InputError, match="junk"):
            perceiver.load()

    with_joints = Perceiver("cpu", FixedDetector(), junk)
    with_joints.load()
    assert with_joints.detect_scenes(BLANK, [""], [Guidance()])[0].notes == ()

    without = Perceiver("cpu", lambda images: [[replace(PERSON, joints=None)]], junk)
    without.load()
    with pytest.raises(InputError, match="junk"):
        without.detect_scenes(BLANK, [""], [Guidance()])


@pytest.mark.parametrize("name", ["detector", "pose_model"])
def test_a_missing_file_is_refused_at_once(tmp_path, name):
    with pytest.raises(InputError, match=rf"absent\.onnx.*`{name}`"):
        Perceiver("cpu", **{name: tmp_path / "absent.onnx"})


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (None, "a list of instances for each"),
        ([PERSON], "a list of instances for each"),
        ([[], []], "a list of instances for each"),
        ([[{"label": "cup"}]], "`Instance` objects"),
        ([[replace(HORSE, mask=np.ones((32, 64), bool))]], r"'horse'.*\(64, 64\), not bool \(32, 64\)"),
        ([[replace(HORSE, mask=np.ones((64, 64)))]], "bool mask.*not float64"),
        ([[replace(HORSE, mask=torch.ones(64, 64))]], "not a Tensor"),
        ([[replace(HORSE, box=(0, 0, np.inf, 1))]], "finite score and box"),
        ([[replace(HORSE, score=np.nan)]], "finite score and box"),
        ([[replace(PERSON, joints=np.ones((17, 2)))]], r"shape \(17, 3\), not \(17, 2\)"),
        ([[replace(PERSON, joints=np.full((17, 3), np.nan))]], "finite joints"),
    ],
)
def test_a_detectors_faults_are_named(found, message):
    with pytest.raises(InputError, match=message):
        Perceiver("cpu", lambda images: found).detect_scenes(BLANK, [""], [Guidance()])
