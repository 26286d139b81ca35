"""Each kernel beside its PyTorch reference, at shapes that SD 1.5 has at 512×512.

On a GPU they are replayed from a CUDA graph, which gives the device's time. The denoising loop launches the
guidance kernels one by one, so those are timed that way too. Triton's interpreter is never timed.
"""

from functools import partial

import pytest
import torch

from hoifast_kernels import extension, operations
from hoifast_kernels.coefficients import Coefficients
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import HALF, ON_GPU
from tests.support.compare import DEVICE, random, relative_error

pytestmark = [
    TIMED,
    pytest.mark.parametrize("kind", [pytest.param("fused", marks=pytest.mark.gpu), "reference"]),
]
half = partial(random, dtype=HALF)


def table():
    row = Coefficients(0.6, 0.8, 1.0, 0.0, 0.64, 0.77, 0.0, 0.0, 7.5, 0.5, 0.5, 1.0, 4)
    return torch.tensor([row], device=DEVICE)


def attention_masks():
    """Both maps of one image, with 8 points each, for 50 steps."""
    variances = torch.tensor([2000.0, 1000.0], device=DEVICE)
    thresholds = torch.linspace(0.6, 0.96, 50, device=DEVICE).repeat(2, 1)
    return 512 * random(2, 8, 3).sigmoid(), variances, thresholds, 512, 512, 8


def degrade():
    return random(1, 64, 64, 4), random(1, 2, 64, 64, 4), random(1, 2, 64, 64) > 0, table(), 4


def guided_update():
    outputs, degraded, degraded_outputs = (random(1, 2, 64, 64, 4, seed=seed) for seed in range(3))
    return random(1, 64, 64, 4), outputs, table(), degraded, degraded_outputs


def group_norm(side, channels, skipped):
    skip = half(2, side, side, skipped, seed=1) if skipped else None
    shift, (weight, bias) = random(2, channels + skipped), random(2, channels + skipped, seed=1)
    return half(2, side, side, channels), skip, shift, weight, bias, 32, 1e-5, True


def layer_norm(tokens, width):
    return half(2, tokens, width), random(width), 1e-5


def geglu(tokens, width):
    return half(2, tokens, width), half(8 * width, width) / width**0.5, half(8 * width)


def interleave(batch, side, channels):
    return (half(batch, side + 1, side + 1, 4 * channels),)


def token_attention(cells, width, heads):
    return half(1, cells, width), half(1, 77, width), random(1, 77).sigmoid(), heads


def object_mask():
    return random(1, 5, 32, 32).exp(), random(1, 512, 512) > -1


GUIDANCE = {make.__name__: make for make in (attention_masks, degrade, guided_update)}
NETWORK = {
    "group_norm-64x64x320": partial(group_norm, 64, 320, 0),
    "group_norm-16x16x2560": partial(group_norm, 16, 1280, 1280),
    "layer_norm-4096x320": partial(layer_norm, 4096, 320),
    "geglu-4096x320": partial(geglu, 4096, 320),
    "geglu-256x1280": partial(geglu, 256, 1280),
    "interleave-32x32x640": partial(interleave, 2, 32, 640),
    "interleave-256x256x256": partial(interleave, 1, 256, 256),  # the VAE's largest
    "token_attention-1024x640": partial(token_attention, 1024, 640, 10),
    "object_mask-32x32": object_mask,
}


def time_kernel(benchmark, job, name, kind, inputs, *, graphed):
    def first(outputs):
        return outputs[0] if isinstance(outputs, tuple) else outputs

    if name == "attention_masks" and kind == "fused" and (obstacle := extension.obstacle(DEVICE)):
        pytest.skip(obstacle)
    ops = operations.fused(DEVICE) if kind == "fused" else operations.REFERENCE
    run = partial(getattr(ops, name), *inputs)
    run()
    repeats, calls = (20, 50) if ON_GPU else (3, 1)
    output = first(measure(benchmark, job, kind, run, repeats=repeats, calls=calls, graphed=graphed))
    exact = [x.float() if torch.is_tensor(x) and x.dtype == torch.float16 else x for x in inputs]
    expected = first(getattr(operations.REFERENCE, name)(*exact))
    # A mask's cell that lies on the threshold may fall either way.
    assert relative_error(output, expected) < (5e-2 if output.dtype == torch.bool else 2e-3)


@pytest.mark.parametrize("way", ["launched", pytest.param("graphed", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GUIDANCE)
def test_guidance_kernel(benchmark, name, way, kind):
    time_kernel(benchmark, f"{name} {way}", name, kind, GUIDANCE[name](), graphed=way == "graphed")


@pytest.mark.parametrize("shape", NETWORK)
def test_network_kernel(benchmark, shape, kind):
    time_kernel(benchmark, shape, shape.partition("-")[0], kind, NETWORK[shape](), graphed=ON_GPU)
