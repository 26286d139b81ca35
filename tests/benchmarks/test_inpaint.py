"""Free-form inpainting beside compiled diffusers, and what the attention mask adds to a given one."""

import pytest

from tests.benchmarks.contenders import ENGINES
from tests.benchmarks.inpainting import photo_and_mask, steps
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import DEFAULT_ENGINE, ON_GPU, new_prompts
from tests.support.compare import pixel_gap

pytestmark = [TIMED, pytest.mark.usefixtures("whole_images")]
REPEATS = 5 if ON_GPU else 3


@pytest.mark.parametrize("case", [*ENGINES, "compiled"])
def test_inpaint(benchmark, inpainters, workload, case):
    contender, (photo, mask), count = inpainters(case), photo_and_mask(workload), steps(workload)

    def run():
        if case in ENGINES:
            return contender.inpaint(
                photo, *new_prompts(), mask=mask, object="horse", steps=count, seed=0
            ).image
        return contender.inpaint([photo], [mask], new_prompts(), ["horse"], count, [0])[0]

    run()
    assert pixel_gap(measure(benchmark, "inpaint", case, run, repeats=REPEATS), photo)


@pytest.mark.parametrize("case", [DEFAULT_ENGINE])
def test_inpaint_at_a_given_place(benchmark, inpainters, workload, case):
    pipeline, (photo, mask) = inpainters(case), photo_and_mask(workload)

    def run():
        places = {"mask": mask, "object_mask": mask}
        return pipeline.inpaint(
            photo, *new_prompts(), **places, object="horse", steps=steps(workload), seed=0
        )

    run()
    assert pixel_gap(measure(benchmark, "inpaint, given mask", case, run, repeats=REPEATS).image, photo)
