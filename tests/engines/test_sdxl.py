"""SDXL gives diffusers' image on the engines that compile or capture its networks."""

from importlib.util import find_spec

import pytest
import torch

from tests.engines.test_triton import anywhere  # noqa: F401
from tests.engines.test_trt import gpu  # noqa: F401
from tests.engines.toys import SMALL_UNET, SMALL_VAE
from tests.support.checkpoints import TINY_XL, random_xl_pipeline
from tests.support.compare import DEVICE, pixel_gap
from tests.support.pipelines import PROMPT, load

BLOCKS = {name: SMALL_UNET[name] for name in ("block_out_channels", "down_block_types", "up_block_types")}
UNET = TINY_XL["unet"] | BLOCKS | {"transformer_layers_per_block": [1, 2], "attention_head_dim": 2}
needs_rtx = pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs tensorrt-rtx")


@pytest.mark.parametrize("engine", ["onnx", pytest.param("trt", marks=needs_rtx), "triton"])
def test_the_image_is_diffusers(request, tmp_path, exports, engine):
    if engine == "trt":
        request.getfixturevalue("gpu")  # TensorRT-RTX builds the graphs, and a stand-in runs them
    stock = random_xl_pipeline(TINY_XL | {"unet": UNET, "vae": SMALL_VAE})
    stock.save_pretrained(tmp_path / "model")
    pipe = load(
        tmp_path / "model", engine=engine, dtype="fp32", device=DEVICE if engine == "triton" else "cpu"
    )
    result = pipe.generate(PROMPT, seed=1, steps=2, sampler="euler", guidance_scale=5, rounds=0)
    (expected,) = stock(PROMPT, num_inference_steps=2, generator=torch.Generator().manual_seed(1)).images
    assert result.engine == engine
    assert pixel_gap(result.image, expected) <= (1 if DEVICE.type == "cpu" else 4)  # a GPU rounds to TF32
