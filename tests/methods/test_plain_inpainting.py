"""Inpainting without an adapter, on ordinary and inpainting checkpoints, against diffusers' pipelines."""

import numpy as np
import pytest
import torch
from diffusers import AutoPipelineForInpainting
from PIL import Image
from safetensors.torch import save_file

from tests.support.checkpoints import random_pipeline, random_xl_pipeline
from tests.support.compare import pixel_gap, random, relative_error
from tests.support.pipelines import PROMPT, load
from tests.support.plain import SCHEDULERS

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
BOX = 8, 8, 48, 56


@pytest.mark.parametrize("channels", [4, 9])
@pytest.mark.parametrize("make", [random_pipeline, random_xl_pipeline], ids=["sd15", "sdxl"])
def test_the_latent_is_diffusers(tmp_path, decoded, make, channels):
    (stock := make(unet={"in_channels": channels})).save_pretrained(tmp_path)
    pipe, mask = load(tmp_path, task="inpaint", safety_checker=False), Image.new("L", PHOTO.size)
    mask.paste(255, BOX)
    config = stock.scheduler.load_config(tmp_path / "scheduler")
    for sampler, strength in ("ddpm", 1), ("euler-a", 0.5), ("dpm++2m", 0.7), ("euler", 1):
        options = {"strength": strength, "guidance_scale": 4}
        pipe.inpaint(PHOTO, PROMPT, box=BOX, seed=2, steps=6, sampler=sampler, **options)
        oracle = AutoPipelineForInpainting.from_pipe(stock, scheduler=SCHEDULERS[sampler](config))
        oracle.set_progress_bar_config(disable=True)
        options |= {"generator": torch.Generator().manual_seed(2), "output_type": "latent"}
        expected = oracle(PROMPT, image=PHOTO, mask_image=mask, num_inference_steps=6, **options).images
        assert relative_error(decoded.pop(), expected) < 2e-5, sampler


def test_a_pipeline_edits_with_its_own_checkpoint_and_loras_unless_another_is_named(tiny_folder, tmp_path):
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_v"
    lora = {f"{layer}.lora_A.weight": random(2, 32).cpu(), f"{layer}.lora_B.weight": random(32, 2).cpu()}
    save_file(lora, tmp_path / "style.safetensors")
    random_pipeline(unet={"in_channels": 9}).save_pretrained(tmp_path / "painter")
    plain, styled, other = (
        load(tiny_folder, safety_checker=False, **options).inpaint(PHOTO, PROMPT, box=BOX, seed=0, steps=2)
        for options in (
            {},
            {"loras": [tmp_path / "style.safetensors"]},
            {"inpaint_model": tmp_path / "painter"},
        )
    )
    assert [each.origin.model for each in (plain, styled, other)] == [tiny_folder.name] * 2 + ["painter"]
    assert pixel_gap(plain.image, styled.image) > 1
