"""With no rounds, hoifast is Stable Diffusion: diffusers' pipeline is the oracle."""

import json

import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionSAGPipeline

from tests.support.checkpoints import SCHEDULER, random_pipeline
from tests.support.compare import pixel_gap, relative_error
from tests.support.pipelines import PROMPT, load, load_stock
from tests.support.plain import SCHEDULERS

every_sampler = pytest.mark.parametrize("sampler", SCHEDULERS)


def from_diffusers(stock, sampler, steps, kind=StableDiffusionPipeline, **options):
    parts = stock.components | {"scheduler": SCHEDULERS[sampler](stock.scheduler.config)}
    pipeline = kind(**parts, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(7)
    return pipeline(PROMPT, num_inference_steps=steps, generator=generator, **options).images


@every_sampler
@pytest.mark.parametrize(("width", "height", "steps"), [(64, 64, 50), (520, 776, 2)])
def test_the_image_is_diffusers(pipe, stock, sampler, width, height, steps):
    options = {"width": width, "height": height, "negative_prompt": "blurry", "guidance_scale": 5.0}
    result = pipe.generate(PROMPT, seed=7, rounds=0, sampler=sampler, steps=steps, **options)
    assert pixel_gap(result.image, from_diffusers(stock, sampler, steps, **options)[0]) <= 1


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"prediction_type": "v_prediction"},
        {"timestep_spacing": "trailing", "set_alpha_to_one": True},
        {"timestep_spacing": "leading", "beta_schedule": "linear"},
    ],
    ids=str,
)
def test_the_checkpoints_schedule_is_followed(tmp_path, decoded, config):
    random_pipeline().save_pretrained(tmp_path)
    # Like Stable Diffusion's own, this file leaves keys out, and each sampler has its own defaults for them.
    (tmp_path / "scheduler" / "scheduler_config.json").write_text(json.dumps(SCHEDULER | config))
    pipe, stock = load(tmp_path), load_stock(tmp_path)
    for sampler in SCHEDULERS:
        for steps in 1, 2, 7:
            pipe.generate(PROMPT, seed=7, rounds=0, sampler=sampler, steps=steps)
            expected = from_diffusers(stock, sampler, steps, output_type="latent")
            assert relative_error(decoded.pop(), expected) < 2e-5, (sampler, steps)


@every_sampler
def test_a_schedule_that_starts_from_pure_noise_gives_an_image(tmp_path, decoded, sampler):
    stock = random_pipeline(scheduler={"prediction_type": "v_prediction", "timestep_spacing": "trailing"})
    stock.scheduler = SCHEDULERS["ddim"](stock.scheduler.config, rescale_betas_zero_snr=True)
    stock.save_pretrained(tmp_path)
    load(tmp_path).generate(PROMPT, seed=7, rounds=0, sampler=sampler, steps=5)
    assert relative_error(decoded.pop(), from_diffusers(stock, sampler, 5, output_type="latent")) < 2e-3


def test_sag_is_diffusers(pipe, stock, decoded):
    for method in "sag", "pibg":
        pipe.generate(PROMPT, seed=7, method=method, rounds=0, steps=10, width=136, height=96)
    sag, plain = decoded
    options = {"width": 136, "height": 96, "output_type": "latent"}
    expected = from_diffusers(stock, "ddim", 10, StableDiffusionSAGPipeline, **options)
    assert relative_error(sag, expected) < 1e-5 < 1e-2 < relative_error(plain, expected)
