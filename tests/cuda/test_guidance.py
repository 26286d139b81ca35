"""The cheap round, the rescale and a caller's term, none of which may wait for the device in a step."""

import pytest

from tests.support.compare import psnr
from tests.support.pipelines import PROMPT

pytestmark = pytest.mark.gpu


def guide(scene, masks):
    weak = masks.any(1)[..., None]
    return lambda step: weak[step.index] * (step.conditional - step.predict(0.9 * step.latent, True))


@pytest.mark.parametrize("own", [{}, {"guide": guide}], ids=["cheap", "with a term"])
def test_a_guided_round_gives_the_cpus_picture(on_gpu, pipe, own):
    schedule = {"skipped_share": 0.25, "guided_steps": 1}
    options = {"seed": 0, "steps": 4, "rounds": 1, "guidance": schedule, "guidance_rescale": 0.7, **own}
    made, expected = (each.generate(PROMPT, **options).rounds for each in (on_gpu, pipe))
    assert psnr(made[1].image, expected[1].image) > 6 + psnr(expected[0].image, expected[1].image)
