"""Free-form inpainting beside diffusers, and what the attention mask adds to a given one."""

from functools import partial

import numpy as np

from tests.benchmarks.inpainting import InpaintingBaseline, models, photo_and_mask, steps
from tests.benchmarks.timing import TIMED, assert_same_results, race
from tests.benchmarks.workload import ENGINES, ON_GPU, TUNED, new_prompts

pytestmark = TIMED


def test_inpaint(benchmark, contenders, workload):
    (photo, mask), count = photo_and_mask(workload), steps(workload)

    def ours(pipeline, prompts, steps, **options):
        return pipeline.inpaint(
            photo, *prompts, mask=mask, object="horse", steps=steps, seed=0, **options
        ).image

    def theirs(baseline, prompts, steps):
        return baseline.inpaint([photo], [mask], prompts, ["horse"], steps, [0])[0]

    runs = {
        case: partial(ours, each)
        if case in ENGINES
        else partial(theirs, InpaintingBaseline(each, models(workload)[1]))
        for case, each in contenders.among(*ENGINES, *TUNED, model="inpainting").items()
    }
    given = f"{workload.engine}, given mask"
    if ON_GPU or not workload.full:  # a CPU would take a minute to show a difference of milliseconds
        runs[given] = partial(ours, contenders.pipeline("inpainting"), object_mask=mask)
        benchmark.extra_info["algorithms"] = {given: "a given mask"}
    for run in reversed(runs.values()):  # converting a baseline takes the most memory, so that comes first
        run(new_prompts(), 3 if ON_GPU else 2)
    results = race(benchmark, "inpaint", runs, repeats=workload.repeats, given=lambda: (new_prompts(), count))
    inner = np.add(mask.getbbox(), np.array([1, 1, -1, -1]) * workload.size // 64).tolist()  # within the seam
    painted = {case: [image.crop(inner)] for case, image in results.items() if case != given}
    assert_same_results(benchmark, painted, workload.dtype)
