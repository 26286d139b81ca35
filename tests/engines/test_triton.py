"""The `triton` engine. Without a GPU the first two tests run, interpreted and with no CUDA graph.

tests/cuda has its tasks.
"""

from dataclasses import replace

import pytest
import torch
from diffusers import UNet2DConditionModel

from hoifast import HoifastError, Request
from hoifast_engines.backends import pytorch
from hoifast_engines.networks.lowering import Lowering
from hoifast_engines.networks.unet import UNet
from hoifast_kernels import operations
from tests.support.checkpoints import SD15, quickly_random
from tests.support.compare import DEVICE, psnr, random, relative_error
from tests.support.pipelines import PROMPT, load

pytest.importorskip("triton")
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def anywhere(monkeypatch, tmp_path):
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path))  # so that no earlier verdict stands in
    if DEVICE.type == "cpu":
        monkeypatch.setattr(pytorch, "triton_obstacle", lambda device: None)
        monkeypatch.setattr(pytorch, "GraphCapturer", lambda *_: lambda plan: plan)
    elif obstacle := pytorch.triton_obstacle(DEVICE):
        pytest.skip(obstacle)


def on_triton(folder, **options):
    return load(folder, engine="triton", device=DEVICE, **options)


def assert_close(results, expected, decibels):
    for result, other in zip(results, expected, strict=True):
        for entry, twin in zip(result.rounds, other.rounds, strict=True):
            assert psnr(entry.image, twin.image) > decibels


def test_it_passes_its_comparison_and_gives_the_torch_engines_images(small_folder):
    request = Request(PROMPT, seed=0, steps=1, rounds=1, width=16, height=24, method="blur")
    result = on_triton(small_folder, dtype="fp32").generate(request)
    assert (result.engine, len(result.rounds)) == ("triton", 2)
    assert_close([result], [load(small_folder).generate(request)], 60)


def test_a_kernel_that_cannot_be_compiled_is_one_line(tiny_folder, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one")

    monkeypatch.setattr(operations, "fused", lambda device: replace(operations.REFERENCE, group_norm=fail))
    with pytest.raises(HoifastError, match=r"triton engine failed here .*C compiler. Please.*engine=.torch."):
        on_triton(tiny_folder)


@gpu
@pytest.mark.parametrize("size", [(64, 64), (97, 65)], ids=str)
def test_at_full_size_the_error_is_at_most_twice_that_of_diffusers_in_fp16(size):
    source = quickly_random(UNet2DConditionModel, SD15["unet"]).to(DEVICE)
    unet = UNet(Lowering(DEVICE, torch.float16), source)
    x, text, t = random(1, 4, *size), random(2, 77, 768), torch.tensor([500.0], device=DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = source(x.repeat(2, 1, 1, 1), t, text).sample
    rounded = source.half()(x.repeat(2, 1, 1, 1).half(), t, text.half()).sample
    conditions = unet.conditioning.time(t), unet.conditioning.text(text[None])
    (actual,) = unet(x.permute(0, 2, 3, 1).contiguous(), *conditions, operations.fused(DEVICE))
    assert relative_error(actual[0].permute(0, 3, 1, 2), exact) <= 2 * relative_error(rounded, exact)
