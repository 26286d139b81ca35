"""SDXL against diffusers' pipeline, and its methods against the plain implementation."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from hoifast import Request
from hoifast.runtime import executor
from tests.methods.test_pibg import MAPS, OPTIONS, SIZE, STEPS, assert_same_guidance
from tests.support import plain
from tests.support.checkpoints import random_xl_pipeline
from tests.support.compare import pixel_gap, relative_error
from tests.support.pipelines import PROMPT, gated, load


@pytest.fixture(scope="module")
def stock_xl():
    return random_xl_pipeline()


@pytest.fixture(scope="module")
def xl(stock_xl, tmp_path_factory):
    stock_xl.save_pretrained(folder := tmp_path_factory.mktemp("xl"))
    return load(folder, safety_checker=False)


def as_sd15(stock, size):
    """With the interface that `plain` is written for. The negative prompt is empty, which means zeros."""
    conditional, unconditional, pooled, zeros = stock.encode_prompt(PROMPT, device="cpu")
    ids = torch.tensor([[size[1], size[0], 0, 0, size[1], size[0]]]).float()

    def unet(x, t, text):
        added = {"text_embeds": pooled if text is conditional else zeros, "time_ids": ids}
        return stock.unet(x, t, text, added_cond_kwargs=added)

    return SimpleNamespace(
        scheduler=stock.scheduler, unet=unet, encode_prompt=lambda *_: (conditional, unconditional)
    )


@pytest.mark.parametrize(("negative", "scale"), [(None, 5.0), ("blurry", 7.5), (None, 1.0), (None, 0.0)])
def test_the_image_is_diffusers(xl, stock_xl, negative, scale):
    options = {"width": 96, "height": 72, "negative_prompt": negative, "guidance_scale": scale}
    result = xl.generate(PROMPT, seed=7, rounds=0, sampler="euler", steps=6, **options)
    generator = torch.Generator().manual_seed(7)
    (expected,) = stock_xl(PROMPT, num_inference_steps=6, generator=generator, **options).images
    assert pixel_gap(result.image, expected) <= 1


@pytest.mark.parametrize("sampler", ["ddim", "euler-a"])
def test_pibg_is_the_plain_implementations(xl, stock_xl, decoded, sampler):
    xl.generate(PROMPT, rounds=1, sampler=sampler, **OPTIONS)
    expected, _ = plain.sample(as_sd15(stock_xl, SIZE), PROMPT, 3, SIZE, STEPS, sampler, MAPS)
    assert_same_guidance(*decoded, expected)


@pytest.mark.parametrize("inversion", ["direct", "null-text"])
def test_an_inversion_with_no_guidance_added_is_the_plain_one(xl, stock_xl, decoded, inversion):
    unguided = {"pose_scale": 0, "interaction_scale": 0}
    options = {"method": "pibg", "rounds": 1, "steps": 2, "inversion": inversion, "guidance": unguided}
    draft = xl.generate(PROMPT, seed=1, **options).rounds[0].image
    pixels = torch.from_numpy(np.array(draft)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = stock_xl.vae.encode(pixels).latent_dist.mean * stock_xl.vae.config.scaling_factor
    if inversion == "null-text":
        expected = plain.null_text(as_sd15(stock_xl, draft.size), PROMPT, expected, 2)
    assert relative_error(decoded[-1], expected) < 2e-3


def test_sag_changes_the_draft_by_its_scale(xl, decoded):
    for scale in 0, 0.75:
        xl.generate(PROMPT, seed=1, steps=3, method="sag", guidance={"sag_scale": scale}, width=128)
    xl.generate(PROMPT, seed=1, steps=3, rounds=0, width=128)
    unguided, guided, draft = decoded
    assert relative_error(unguided, draft) < 1e-5 < 1e-3 < relative_error(guided, draft)


def test_resampling_repaints_a_box_and_nothing_else(xl):
    photo = Image.new("RGB", (96, 80), "gray")
    result = xl.refine(photo, PROMPT, box=(20, 20, 60, 60), steps=2, candidates=2, rounds=1, seed=0)
    changed = (np.asarray(result.image) != 128).any(2)
    assert changed[20:60, 20:60].sum() == changed.sum() > 0


def test_prompts_of_mixed_lengths_are_batched_by_length_and_no_batch_fails(xl, monkeypatch):
    prompts = ["a", "x " * 80, "b", "y " * 160, "z " * 80, "w " * 160]
    requests = [Request(prompt, seed=1, steps=2, rounds=0) for prompt in prompts]
    alone, advance, batches = xl.generate_many(requests, batch_size=1), executor.advance, []

    def watched(engine, states):
        batches.append([state.contexts.shape[1] - 1 for state in states])
        advance(engine, states)

    monkeypatch.setattr(executor, "advance", watched)
    with gated(xl):
        futures = xl.submit_many(requests)
    assert all(pixel_gap(a.result().image, b.image) <= 1 for a, b in zip(futures, alone, strict=True))
    assert sorted(batches) == sorted(2 * [[77, 77], [154, 154], [231, 231]])
