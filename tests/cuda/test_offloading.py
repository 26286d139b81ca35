"""FLUX on users' cards, with the card scaled down as far as the weights are from FLUX's 33.7 GB."""

import pytest
from diffusers import FluxInpaintPipeline, FluxPipeline
from transformers import T5Config, T5EncoderModel

from hoifast.sampling import pipeline_model
from tests.simulated_cuda import driver
from tests.simulated_cuda.memory import card
from tests.support.compare import pixel_gap
from tests.support.families import random_flux
from tests.support.pipelines import load

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not driver.is_installed(), reason="needs the simulation")]


def with_eight_tokens(encode):
    return lambda *args, **kwargs: encode(*args, **kwargs | {"max_sequence_length": 8})


def test_flux_draws_the_same_on_any_card(tmp_path, monkeypatch):
    stock = random_flux(num_attention_heads=32, num_layers=3, num_single_layers=3)
    stock.text_encoder_2 = T5EncoderModel(
        T5Config(vocab_size=185_000, d_model=16, d_ff=16, num_layers=1, num_heads=1)
    )
    stock.save_pretrained(tmp_path)
    sizes = [2 * each.num_parameters() for each in (stock.transformer, stock.text_encoder_2)]
    gigabyte = sum(sizes) / 33.7
    monkeypatch.setattr(pipeline_model, "WORKING_BYTES_PER_PIXEL", 4.3 * gigabyte / 256**2)
    for kind in (
        FluxPipeline,
        FluxInpaintPipeline,
    ):  # the activations of 512 tokens would outweigh these weights
        monkeypatch.setattr(kind, "_get_t5_prompt_embeds", with_eight_tokens(kind._get_t5_prompt_embeds))
    images = []
    for size, offloaded in (80, None), (32, "each network"), (12, "each layer"):
        with card(size * gigabyte) as gpu, load(tmp_path, device="auto", safety_checker=False) as pipe:
            assert not offloaded or gpu.peak < gigabyte
            draft = pipe.generate("a horse", width=16, height=16, steps=2, rounds=0, seed=0)
            pipe.models.primary.photo_sizes = [(16, 16)]
            painted = pipe.inpaint(draft.image, "a cup", box=(0, 0, 8, 8), steps=1, seed=0)
        assert [offloaded in line for line in draft.warnings] == ([True] if offloaded else [])
        images.append(painted.image)
    assert pixel_gap(images[0], images[1]) == pixel_gap(images[0], images[2]) == 0
