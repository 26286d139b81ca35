"""Stable Diffusion's own VAE on each engine, against diffusers in fp32. The hub has to be reachable."""

from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image

from hoifast_engines import selection
from hoifast_engines.engine import Engine, Networks
from hoifast_engines.errors import EngineError
from tests.engines.toys import CPU
from tests.support.compare import DEVICE, psnr, relative_error
from tests.support.hub import hub_model
from tests.support.pipelines import load

PICTURE = Path(__file__).parents[2] / "examples" / "spare-arm.png"
SIZE = 72, 64  # an odd number of latent pixels across
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def folder():
    return hub_model("stabilityai/sd-vae-ft-mse")


@pytest.fixture(scope="module")
def vae(folder):
    return AutoencoderKL.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def picture():
    return Image.open(PICTURE).convert("RGB").resize(SIZE)


@pytest.fixture(scope="module")
def expected(vae, picture):
    """The picture's pixels, their latent, and what diffusers decodes from that. Channels are last."""
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    mean = vae.encode(pixels).latent_dist.mean
    maps = pixels, vae.config.scaling_factor * mean, vae.decode(mean).sample
    return [each[0].permute(1, 2, 0).contiguous() for each in maps]


@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [
        ("torch", "fp32", 1e-4),
        ("torch", "bf16", 4e-2),
        ("openvino", "fp32", 1e-4),
        ("openvino", "bf16", 4e-2),
        ("onnx", "fp32", 1e-4),
        pytest.param("triton", "fp16", 1e-2, marks=pytest.mark.gpu),
        pytest.param("trt", "fp16", 3e-2, marks=pytest.mark.gpu),
    ],
)
def test_each_engine_encodes_and_decodes_as_diffusers_does(stock, vae, expected, name, dtype, limit):
    device = DEVICE if name in ("triton", "trt") else CPU
    try:
        backend = selection.choose_backend(name, device, selection.DTYPES[dtype])
    except EngineError as error:
        pytest.skip(str(error))
    engine = Engine(Networks(stock.unet, vae, device, selection.DTYPES[dtype]), backend)
    with engine.exclusive():
        pixels, latent, decoded = (each.to(device) for each in expected)
        errors = (
            relative_error(engine.encode(pixels)[0], latent),
            relative_error(engine.decode(latent), decoded),
        )
    assert max(errors) < limit


def test_a_pipeline_takes_it_in_place_of_its_own(tiny_folder, folder, picture, expected):
    with load(tiny_folder, vae=folder) as pipeline:
        loaded = pipeline.models.primary
        with loaded.engine.exclusive():
            returned = loaded.model.decode(loaded.model.encode(picture))
    assert np.abs(np.array(returned) - 127.5 * (expected[2].clamp(-1, 1).numpy() + 1)).max() < 1
    assert psnr(returned, picture) > 20  # diffusers gives 23 dB at this small size
