"""On a GPU, detection holds up no other request, and a caller's own code stays on the pipeline's thread."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from hoifast import DeadlineExceeded, HoifastError, Request
from hoifast.loading.bundle import MINI
from hoifast.perception import maskrcnn, onnx_network
from hoifast.perception.pose import PoseModel
from hoifast.sampling.model import Model
from tests.perception.test_maskrcnn import IMAGES, lightened
from tests.perception.test_maskrcnn import model as network  # noqa: F401
from tests.support.checkpoints import random_pipeline
from tests.support.compare import DEVICE
from tests.support.pipelines import PROMPT, load
from tests.support.scenes import fixed_instances

pytestmark = pytest.mark.gpu
GUIDED = Request(PROMPT, seed=0, steps=1, rounds=1, method="blur")
PATIENCE, POSE_FILE = 120, MINI / "pose.onnx"


class Watched:
    """A detector that leaves the joints to a pose model, which can be held or made to fail."""

    def __init__(self, pose_model):
        self.threads, self.reached, self.open = {}, threading.Event(), threading.Event()
        self.pose_model, self.failures = pose_model, []
        self.open.set()

    def note(self, name):
        self.threads[name] = threading.current_thread().name
        return 0.0

    def __call__(self, images):
        self.note("detector")
        return [[replace(each, joints=None) for each in fixed_instances(*images.shape[-2:])] for _ in images]

    def pose(self, *arguments):
        self.note("pose")
        self.reached.set()
        assert self.open.wait(PATIENCE)
        if self.failures:
            raise self.failures.pop()
        return self.pose_model(*arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_pipeline(safety="passes").save_pretrained(folder := tmp_path_factory.mktemp("checked"))
    return folder


@pytest.fixture
def watched(folder, monkeypatch):
    monkeypatch.setattr(onnx_network.onnxruntime, "get_available_providers", list)
    pose_model = PoseModel.load(POSE_FILE, DEVICE)
    watched = Watched(PoseModel.__call__)
    monkeypatch.setattr(PoseModel, "__call__", lambda *arguments: watched.pose(*arguments))
    with load(folder, device=DEVICE, detector=watched, pose_model=pose_model) as watched.pipeline:
        yield watched
        watched.open.set()


def test_other_requests_go_on_while_a_pose_model_runs_and_its_own_can_time_out(watched):
    pipeline = watched.pipeline
    watched.open.clear()
    held = pipeline.submit(GUIDED, score=lambda *_: watched.note("score"))
    assert watched.reached.wait(PATIENCE)
    assert pipeline.generate(PROMPT, steps=2, rounds=0, timeout=PATIENCE).image
    with pytest.raises(DeadlineExceeded):
        pipeline.generate(GUIDED, timeout=0.5)
    assert not held.done()
    watched.open.set()
    assert len(held.result(PATIENCE).rounds[1].scene.joints) == 17
    assert watched.threads == {"detector": "hoifast", "score": "hoifast", "pose": "hoifast-pose"}

    watched.failures.append(HoifastError("The pose model gave NaN"))
    with pytest.raises(HoifastError, match="gave NaN"):
        pipeline.generate(GUIDED)


def test_a_calls_images_wait_together_and_each_is_uploaded_once(watched, monkeypatch):
    uploads, upload, reports = [], Model.upload, []
    monkeypatch.setattr(Model, "upload", lambda model, image: uploads.append(image) or upload(model, image))
    pose = watched.pose_model

    def slow_pose(*arguments):
        """Long enough for the second image to run ahead, if it were let."""
        threading.Event().wait(0.3)
        return pose(*arguments)

    watched.pose_model = slow_pose
    requests = [GUIDED, GUIDED.replace(steps=4, rounds=0)]
    watched.pipeline.generate_many(requests, progress=lambda each: reports.append((each.image, each.stage)))
    assert reports == [(0, "draft"), (1, "draft"), (1, "draft"), (0, "round 1"), (1, "draft"), (1, "draft")]
    assert len(uploads) == 3


@pytest.mark.parametrize(("dtype", "proposals"), [("auto", 300), ("fp32", 1000)])
def test_mask_rcnn_is_fast_except_in_fp32(tiny_folder, network, tmp_path, dtype, proposals):  # noqa: F811
    safetensors.torch.save_file(network.state_dict(), weights := tmp_path / "detector.safetensors")
    with load(
        tiny_folder, device=DEVICE, engine="torch", dtype=dtype, detector=weights, pose_model=POSE_FILE
    ) as pipeline:
        detector = pipeline.models.perceiver._loaded_detector()
    weights.unlink()  # 177 MB
    assert detector.model.rpn.post_nms_top_n() == proposals
    assert next(detector.model.backbone.parameters()).dtype == (
        torch.float32 if dtype == "fp32" else torch.float16
    )
    if dtype == "auto":
        lightened(detector.model)
        ((best, *_),) = detector(IMAGES[:1], min_score=0)
        ((expected, *_),) = maskrcnn.MaskRCNN("cpu", model=network, min_score=0)(IMAGES[:1])
        assert best.label == expected.label
        np.testing.assert_allclose(best.box, expected.box, atol=1)
