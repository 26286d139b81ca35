"""Sizes and batches that nothing was tuned to: plain sampling in Python and over HTTP, beside diffusers."""

import pytest
import torch
from diffusers import DDIMScheduler

from hoifast import Request
from hoifast.server import Limits, create_app
from tests.server.support import running

from .timing import TIMED, measure
from .workload import DEFAULT_ENGINE, new_prompts

pytestmark = [TIMED, pytest.mark.usefixtures("whole_images")]
# Width and height at full size, and images.
SHAPES = [(384, 640, 1), (384, 640, 3), (384, 640, 16), (768, 768, 1), (768, 768, 3), (1024, 1024, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "{}x{}-{}".format(*shape))
@pytest.mark.parametrize(
    ("case", "way"), [(DEFAULT_ENGINE, "python"), (DEFAULT_ENGINE, "http"), ("eager", "")]
)
def test_untuned(benchmark, contenders, workload, case, way, shape):
    width, height, images = *(side * workload.size // 512 for side in shape[:2]), shape[2]
    job, contender = f"{images} at {width}x{height}", contenders[case]
    options = {"seed": 0, "steps": workload.steps, "rounds": 0}

    def in_python():
        return contender.generate_many(
            Request.batch(new_prompts(), images, width=width, height=height, **options)
        )

    def over_http():
        halves = [images] if images <= 10 else [images // 2] * 2  # OpenAI's limit on n
        asked = {"prompt": new_prompts()[0], "size": f"{width}x{height}", **options}
        return [
            entry for n in halves for entry in client.generate(n=n, **asked).raise_for_status().json()["data"]
        ]

    def stock():
        pipeline = contender[0].pipeline
        pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        pipeline.set_progress_bar_config(disable=True)
        sizes = {"width": width, "height": height, "num_images_per_prompt": images}
        return pipeline(
            new_prompts(), num_inference_steps=workload.steps, generator=torch.Generator(), **sizes
        ).images

    def timed(name, run):
        run()
        assert len(measure(benchmark, job, name, run, repeats=2)) == images

    if way == "http":
        with running(create_app(contender, tasks=["generate"], limits=Limits(max_work=10**5))) as client:
            client.timeout = None
            timed("http", over_http)
    else:
        timed(case, in_python if way else stock)
