"""With no rounds, hoifast is Stable Diffusion: diffusers' pipeline is the oracle."""

import json

import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionSAGPipeline

from hoifast import Request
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


@pytest.fixture(scope="module")
def zero_snr(tmp_path_factory):
    """Like NoobAI's v-prediction models, whose scheduler says `leading`."""
    stock, folder = (
        random_pipeline(scheduler={"prediction_type": "v_prediction"}),
        tmp_path_factory.mktemp("v"),
    )
    stock.scheduler = SCHEDULERS["ddim"](
        stock.scheduler.config, rescale_betas_zero_snr=True, timestep_spacing="leading"
    )
    stock.save_pretrained(folder)
    stock.scheduler = SCHEDULERS["ddim"](stock.scheduler.config, timestep_spacing="trailing")
    return load(folder), stock


@pytest.mark.parametrize("sampler", [each for each in SCHEDULERS if "karras" not in each])
def test_a_zero_snr_model_starts_from_pure_noise_and_rescales_its_guidance(zero_snr, decoded, sampler):
    pipe, stock = zero_snr
    pipe.generate(PROMPT, seed=7, rounds=0, sampler=sampler, steps=5)
    rescaled, plain = (
        from_diffusers(stock, sampler, 5, output_type="latent", guidance_rescale=share) for share in (0.7, 0)
    )
    assert relative_error(decoded[0], rescaled) < 2e-3 < 1e-2 < relative_error(decoded[0], plain)


def test_fast_spreads_a_zero_snr_models_steps_as_any_other_models(zero_snr, pipe, decoded):
    zero, stock = zero_snr
    request = zero.generate(PROMPT, seed=7, rounds=0, fast=True).request
    own, usual = (each.models.primary.model.schedule(request.sampler, request.steps) for each in (zero, pipe))
    assert own.timesteps.tolist() == usual.timesteps.tolist() and own.timesteps[0] == 999
    alphas = stock.scheduler.alphas_cumprod[own.timesteps.astype(int)]
    assert 1 / (1 + own.sigmas**2) == pytest.approx(alphas.numpy(), abs=1e-3)
    assert decoded[0].isfinite().all()


def test_guidance_rescale_is_each_images_own(pipe, stock, decoded):
    shares = 0.0, 0.4
    pipe.generate_many([Request(PROMPT, seed=7, rounds=0, steps=3, guidance_rescale=each) for each in shares])
    for latent, share in zip(decoded, shares, strict=True):
        expected = from_diffusers(stock, "ddim", 3, output_type="latent", guidance_rescale=share)
        assert relative_error(latent, expected) < 2e-5


def test_sag_is_diffusers(pipe, stock, decoded):
    for method in "sag", "pibg":
        pipe.generate(PROMPT, seed=7, method=method, rounds=0, steps=10, width=136, height=96)
    sag, plain = decoded
    options = {"width": 136, "height": 96, "output_type": "latent"}
    expected = from_diffusers(stock, "ddim", 10, StableDiffusionSAGPipeline, **options)
    assert relative_error(sag, expected) < 1e-5 < 1e-2 < relative_error(plain, expected)
