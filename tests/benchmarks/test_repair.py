"""What the default `refine` costs for a sound photo of one person, and of four."""

from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from hoifast import Pipeline
from hoifast.perception.pose import PoseModel
from tests.benchmarks.detectors import CountedDetector, OwnMaskRCNN, hand_over
from tests.benchmarks.test_jobs import RESAMPLE_STEPS, share
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import PROMPT
from tests.support.compare import DEVICE
from tests.support.scenes import POSE, rectangle

pytestmark = TIMED


class Crowd(CountedDetector):
    people = 1

    def __call__(self, images):
        super().__call__(images)
        height, width = images.shape[-2:]
        boxes = [np.multiply([k + 0.15, 0.2, k + 0.85, 0.8], [width / 4, height] * 2) for k in range(4)]
        return [[rectangle("person", box, (height, width)) for box in boxes[: self.people]] for _ in images]


class PoseInBox(PoseModel):
    """No candidate changes it, so none wins."""

    def __call__(self, images, boxes):
        super().__call__(images, boxes)
        starts, ends = np.reshape(boxes, (-1, 2, 1, 2)).swapaxes(0, 1)
        points = starts + (ends - starts) * (POSE[:, :2] - [0.6, 0.5]) / [3.6, 7]
        return np.dstack([points, np.tile(POSE[:, 2], (len(boxes), 1))])


@pytest.fixture(scope="module")
def loaded(workload):
    if workload.pose_model is None:
        pytest.skip("there is no pose model to time")
    detector, poses = Crowd(OwnMaskRCNN, workload), PoseInBox.load(workload.pose_model, DEVICE)
    options = {"engine": workload.engine, "dtype": workload.precision}
    with Pipeline.load(workload.checkpoint, detector=detector, pose_model=poses, **options) as pipeline:
        hand_over(pipeline, detector)
        pipeline.refine(photo(workload), PROMPT, resample_steps=1, rounds=1, candidates=2)
        yield pipeline, detector


def photo(workload):
    colours = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((2 * workload.size, workload.size))


@pytest.mark.parametrize("people", [1, 4])
def test_sound_photo(benchmark, workload, loaded, people):
    (pipeline, detector), steps = loaded, share(workload, RESAMPLE_STEPS)
    detector.people, engine = people, pipeline.models.primary.engine

    def refine():
        return pipeline.refine(photo(workload), PROMPT, resample_steps=steps, seed=0)

    with patch.object(engine, "unet", wraps=engine.unet) as unet:
        result = measure(benchmark, f"refine, people: {people}", workload.engine, refine, repeats=1)
    evaluations = sum(2 * len(call.args[0]) for call in unet.call_args_list)
    benchmark.extra_info["note"] = f"{evaluations} U-Net evaluations, at {steps} steps for each candidate"
    assert evaluations and not result.changed
