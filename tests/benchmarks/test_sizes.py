"""What nothing was tuned to: plain sampling at other sizes and batches and on SD 2, beside diffusers."""

from functools import partial

import pytest
import torch
from diffusers import DDIMScheduler

from hoifast import Pipeline, Request
from tests.benchmarks import files
from tests.benchmarks.interfaces import client_of, command, pictures_in
from tests.benchmarks.stock import StockNetworks
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import DEFAULT_ENGINE, HALF, new_prompts
from tests.support.compare import DEVICE

pytestmark = [TIMED, pytest.mark.usefixtures("whole_images")]
# Width and height at full size, and images.
SHAPES = [(384, 640, 1), (384, 640, 3), (384, 640, 16), (768, 768, 1), (768, 768, 3), (1024, 1024, 1)]


class Sampling:
    def __init__(self, workload, shape):
        self.width, self.height = (side * workload.size // 512 for side in shape[:2])
        self.images, self.size, self.steps = shape[2], f"{self.width}x{self.height}", workload.steps
        self.options = {"seed": 0, "steps": workload.steps, "rounds": 0}

    def in_python(self, pipeline):
        sides = {"width": self.width, "height": self.height}
        return pipeline.generate_many(Request.batch(new_prompts(), self.images, **sides, **self.options))

    def over_http(self, client):
        halves = [self.images] if self.images <= 10 else [self.images // 2] * 2  # OpenAI's limit on n
        asked = {"prompt": new_prompts()[0], "size": self.size, **self.options}
        return [entry for n in halves for entry in pictures_in(client.generate(n=n, **asked))]

    def as_command(self, model, folder):
        asked = {"model": model, "size": self.size, "n": self.images, "o": folder}
        return command("generate", *new_prompts(), **asked, **self.options)

    def with_diffusers(self, networks):
        pipeline = networks.pipeline
        pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        pipeline.set_progress_bar_config(disable=True)
        sizes = {"width": self.width, "height": self.height, "num_images_per_prompt": self.images}
        return pipeline(
            new_prompts(), num_inference_steps=self.steps, generator=torch.Generator(), **sizes
        ).images

    def time(self, benchmark, case, way, *arguments, family=""):
        run, job = partial(way, *arguments), f"{self.images} at {self.size}{family}"
        run()
        assert len(measure(benchmark, job, case, run, repeats=2)) == self.images


def named(shape):
    return "{}x{}-{}".format(*shape)


@pytest.mark.parametrize("shape", SHAPES, ids=named)
@pytest.mark.parametrize(
    ("case", "way"), [*((DEFAULT_ENGINE, way) for way in ("python", "http", "cli")), ("eager", "diffusers")]
)
def test_untuned(benchmark, contenders, workload, tmp_path, case, way, shape):
    job = Sampling(workload, shape)
    if way == "python":
        job.time(benchmark, case, job.in_python, contenders[case])
    elif way == "http":
        with client_of(contenders[case], "generate") as client:
            job.time(benchmark, way, job.over_http, client)
    elif way == "cli":
        job.time(benchmark, way, job.as_command, workload.checkpoint, tmp_path)
    else:
        job.time(benchmark, case, job.with_diffusers, contenders[case][0])


@pytest.mark.parametrize("shape", [(768, 768, 1), (768, 768, 3)], ids=named)
@pytest.mark.parametrize("side", ["hoifast", "diffusers"])
def test_sd2(benchmark, contenders, workload, side, shape):
    path = workload.checkpoint.with_name(f"{workload.checkpoint.name}-sd2")
    model, job = files.once(path, partial(files.write_sd2, full=workload.full)), Sampling(workload, shape)
    if side == "hoifast":
        pipeline = contenders.only("SD 2", lambda: Pipeline.load(model, engine=DEFAULT_ENGINE, device=DEVICE))
        job.time(benchmark, DEFAULT_ENGINE, job.in_python, pipeline, family=", SD 2")
    else:
        networks = contenders.only("SD 2 peer", lambda: StockNetworks(model, DEVICE, HALF))
        job.time(benchmark, "eager", job.with_diffusers, networks, family=", SD 2")
