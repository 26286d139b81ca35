"""The ControlNet and the attention maps on the engines that compile, and what a warm-up promises there."""

from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from hoifast import InpaintRequest, InputError, Request
from hoifast_engines.backends import pytorch, runners
from hoifast_engines.backends.trt.backend import TrtBackend
from tests.engines import stand_in
from tests.engines.toys import SMALL_VAE
from tests.support.adapters import random_controlnet, write_adapter
from tests.support.checkpoints import TINY, random_pipeline
from tests.support.compare import DEVICE, relative_error
from tests.support.pipelines import PROMPT, gated, load

pytestmark = pytest.mark.usefixtures("empty_cache")
UNET = TINY["unet"] | {
    "in_channels": 9,
    "block_out_channels": [16, 16, 16],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["UpBlock2D"] * 3,  # few layers, because the exporter's time goes by the layer
}
PHOTO = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 50).convert("RGB")
REQUESTS = [
    InpaintRequest("a cup", object="cup", box=(0, 1, 16, 16), seed=seed, steps=2, **place)
    for seed, place in enumerate(
        [{"placement": "token"}, {"placement": "prompt"}, {"object_box": (2, 4, 9, 12)}]
    )
]


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    folder, base = (
        tmp_path_factory.mktemp("painter"),
        random_pipeline(TINY | {"unet": UNET, "vae": SMALL_VAE}),
    )
    base.save_pretrained(folder / "model")
    write_adapter(folder / "adapter", base.unet, random_controlnet(base.unet.config, (8, 8)))
    return lambda **options: load(
        folder / "model", adapter=folder / "adapter", safety_checker=False, **options
    )


def assert_like_torch(pipe, reference, decoded, requests=REQUESTS):
    masks = []
    for each in pipe, reference:
        with gated(each):
            futures = [each.submit_inpaint(PHOTO, request) for request in requests]
        masks.append([future.result().trace.places for future in futures])
    assert all(map(np.array_equal, *masks))
    assert max(map(relative_error, decoded[: len(requests)], decoded[len(requests) :])) < 1e-4


def test_onnx_exports_the_adapters_networks_and_matches_torch(painter, exports, decoded):
    assert_like_torch(painter(engine="onnx"), painter(), decoded)
    assert {"U-Net with ControlNet", "Prompt-Attention", "mask embedding"} < set(exports)


@pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs tensorrt-rtx")
def test_tensorrt_builds_the_graphs_with_the_maps_as_outputs(painter, exports, decoded, monkeypatch):
    gpu = stand_in.Gpu(monkeypatch)
    monkeypatch.setattr(TrtBackend, "on", lambda device: TrtBackend(gpu.library, device, 10**9))
    monkeypatch.setattr(TrtBackend, "largest_bucket", 2)
    assert_like_torch(painter(engine="trt"), painter(), decoded)
    assert len(gpu.built) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("engine", ["triton", "trt"])
def test_a_gpu_engine_matches_torch(painter, decoded, request, engine, dtype):
    """Rounding may move a pixel of an attention mask, so only the given mask's latent is compared."""
    if engine == "trt":
        request.getfixturevalue("needs_tensorrt")
    pipe, reference = painter(engine=engine, device=DEVICE, dtype=dtype), painter()
    for edit in REQUESTS:
        own, expected = (each.inpaint(PHOTO, edit).trace.places for each in (pipe, reference))
        assert own.any() and (own != expected).mean() < 0.15
    assert relative_error(*decoded[-2:]) < 2e-2


@pytest.mark.skipif(DEVICE.type != "cpu" or find_spec("triton") is None, reason="for Triton's interpreter")
def test_interpreted_triton_matches_torch(painter, decoded, monkeypatch):
    monkeypatch.setattr(pytorch, "triton_obstacle", lambda device: None)
    monkeypatch.setattr(pytorch, "GraphCapturer", lambda: lambda plan: plan)
    assert_like_torch(painter(engine="triton"), painter(), decoded, REQUESTS[:1])


def test_after_a_warm_up_nothing_is_built_or_recorded(small_folder, exports, monkeypatch):
    pipe = load(small_folder, engine="onnx", safety_checker=False)
    pipe.warmup(tasks=["generate", "refine"])
    plans, plan = [], runners.StaticRunner._plan

    def watched(runner, *arguments):
        before = set(runner.plans)
        made = plan(runner, *arguments)
        plans.extend(set(runner.plans) - before)
        return made

    monkeypatch.setattr(runners.StaticRunner, "_plan", watched)
    pipe.generate_many(Request.batch([PROMPT], 5, steps=2, rounds=1))
    assert pipe.refine(PHOTO.resize((90, 20)), PROMPT, steps=9, rounds=1, method="blur").image.size == (
        90,
        20,
    )
    for options, message in ({"width": 24}, "not warmed for 24x16: use 16x16"), ({"method": "sag"}, "SAG"):
        with pytest.raises(InputError, match=message):
            pipe.submit(PROMPT, **options)
    assert (plans, sorted(exports)) == ([], ["U-Net", "VAE decoder", "VAE encoder"])
