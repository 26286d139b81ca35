"""Plain sampling at other sizes and batches, and on SD 2 and SDXL, through each interface."""

from contextlib import ExitStack
from functools import partial

import pytest

from hoifast import Request
from tests.benchmarks.baselines import Baseline
from tests.benchmarks.interfaces import client_of, command, pictures_in
from tests.benchmarks.timing import TIMED, assert_same_results, race
from tests.benchmarks.workload import ENGINES, INTERFACES, ON_GPU, TUNED, new_prompts

pytestmark = TIMED
# The model, the width and height at full size, and the number of images.
SHAPES = [
    *(("sd15", 384, 640, images) for images in (1, 3, 16)),
    ("sd15", 768, 512, 1),
    ("sd15", 768, 768, 3),
    ("sd15", 1024, 1024, 1),
    *(("sd2", 768, 768, images) for images in (1, 3)),
    ("sdxl", 1024, 1024, 1),
]
FAMILIES = {"sd15": "", "sd2": ", SD 2", "sdxl": ", SDXL"}


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "{}-{}x{}-{}".format(*shape))
def test_sampling(benchmark, contenders, workload, tmp_path, shape):
    model, *sides, images = shape
    width, height = (side * workload.size // 512 for side in sides)
    size, options = f"{width}x{height}", {"seed": 0, "rounds": 0}

    def in_python(pipeline, prompts, steps):
        requests = Request.batch(prompts, images, width=width, height=height, steps=steps, **options)
        return [result.image for result in pipeline.generate_many(requests)]

    def with_diffusers(networks, prompts, steps):
        return Baseline(networks, None, prompts * images, steps, size=(width, height)).drafts()

    def over_http(prompts, steps):
        halves = [images] if images <= 10 else [images // 2] * 2  # OpenAI's limit on n
        asked = {"prompt": prompts[0], "size": size, "steps": steps, **options}
        return [entry for n in halves for entry in pictures_in(client.generate(n=n, **asked))]

    def as_command(prompts, steps):
        loading = {"model": workload.checkpoint, "engine": workload.engine, "dtype": workload.precision}
        return command(
            "generate", *prompts, size=size, n=images, steps=steps, o=tmp_path, **loading, **options
        )

    runs = {
        case: partial(in_python if case in ENGINES else with_diffusers, each)
        for case, each in contenders.among(*ENGINES, *TUNED, model=model).items()
    }
    ways = {"http": over_http, "cli": as_command} if model == "sd15" else {}
    runs |= {way: run for way, run in ways.items() if way in workload.cases}
    with ExitStack() as stack:
        for case, run in runs.items():
            if case == "http":
                client = stack.enter_context(client_of(contenders.pipeline(), "generate"))
            run(new_prompts(), 3 if ON_GPU else 1)
        job, repeats = f"{images} at {size}{FAMILIES[model]}", min(2, workload.repeats)
        results = race(benchmark, job, runs, repeats=repeats, given=lambda: (new_prompts(), workload.steps))
    assert all(len(each) == images for each in results.values())
    pictures = {case: each for case, each in results.items() if case not in INTERFACES}
    assert_same_results(benchmark, pictures, workload.dtype)
