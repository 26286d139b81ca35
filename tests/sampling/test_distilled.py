"""Turbo, Lightning and LCM: their samplers, their defaults, and sampling without guidance."""

import diffusers
import pytest
import torch

from hoifast import InputError
from hoifast.runtime import executor
from tests.support.checkpoints import SCHEDULER, random_pipeline
from tests.support.compare import relative_error
from tests.support.pipelines import PROMPT, load

TRAILING = {"timestep_spacing": "trailing"}
SCHEDULERS = {
    "euler-trailing": diffusers.EulerDiscreteScheduler.from_config(SCHEDULER | TRAILING),
    "euler-a-trailing": diffusers.EulerAncestralDiscreteScheduler.from_config(SCHEDULER | TRAILING),
    "lcm": diffusers.LCMScheduler.from_config(SCHEDULER),
}


def latent_of(stock, steps, scale):
    generator = torch.Generator().manual_seed(7)
    options = {"num_inference_steps": steps, "guidance_scale": scale, "output_type": "latent"}
    return stock(PROMPT, generator=generator, **options).images


@pytest.fixture
def prompts_evaluated(monkeypatch):
    counts, advance = [], executor.advance

    def watched(engine, states):
        counts.extend(len(state.contexts) for state in states)
        advance(engine, states)

    monkeypatch.setattr(executor, "advance", watched)
    return counts


@pytest.mark.parametrize("sampler", SCHEDULERS)
def test_a_named_sampler_is_diffusers(pipe, decoded, sampler):
    stock = random_pipeline()
    stock.scheduler = SCHEDULERS[sampler]
    for steps, scale in (1, 0), (4, 1), (50, 1.5):
        pipe.generate(PROMPT, seed=7, rounds=0, sampler=sampler, steps=steps, guidance_scale=scale)
        assert relative_error(decoded.pop(), latent_of(stock, steps, scale)) < 2e-5


@pytest.mark.parametrize(
    ("sampler", "unet", "scale"),
    [("euler-a-trailing", {}, 0), ("lcm", {"time_cond_proj_dim": 8}, 7.5)],
    ids=["turbo", "lcm"],
)
def test_a_distilled_checkpoint_brings_its_defaults(
    tmp_path, decoded, prompts_evaluated, sampler, unet, scale
):
    stock = random_pipeline(unet=unet)
    stock.scheduler = SCHEDULERS[sampler]
    stock.save_pretrained(tmp_path)
    pipe = load(tmp_path)
    result = pipe.generate(PROMPT, seed=7, rounds=2, candidates=1, negative_prompt="blurry")
    assert (result.request.sampler, result.request.steps, result.request.guidance_scale) == (
        sampler,
        4,
        scale,
    )
    assert relative_error(decoded[0], latent_of(stock, 4, scale)) < 1e-4
    assert set(prompts_evaluated) == {1}
    assert len(result.rounds) == 3
    assert any("has no effect" in note for note in result.warnings)
    assert pipe.generate(PROMPT, sampler="ddim", steps=1, rounds=0).request.guidance_scale == 7.5


def test_at_a_scale_of_one_the_draft_has_one_prompt_and_pibg_still_has_both(pipe, prompts_evaluated):
    pipe.generate(PROMPT, guidance_scale=1, steps=2, method="pibg", rounds=1)
    assert prompts_evaluated == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"sampler": "lcm", "steps": 51}, "steps"),
        ({"sampler": "pipeline"}, "sampler"),
        ({"guidance_scale": 0, "inversion": "null-text"}, "inversion"),
    ],
)
def test_what_cannot_work_is_refused_before_sampling(pipe, options, field):
    with pytest.raises(InputError) as refusal:
        pipe.submit(PROMPT, **options)
    assert refusal.value.field == field
