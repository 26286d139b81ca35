"""Each kernel beside its PyTorch reference, eager and compiled, at shapes that SD 1.5 has at 512×512.

On a GPU they are replayed from a CUDA graph, which gives the device's time. The denoising loop launches the
guidance kernels one by one, so those are timed that way too. Triton's interpreter is never timed.
"""

from functools import partial

import pytest
import torch

from hoifast_kernels import extension, operations
from hoifast_kernels.coefficients import Coefficients
from tests.benchmarks.timing import TIMED, race
from tests.benchmarks.workload import HALF, ON_GPU
from tests.support.compare import DEVICE, random, relative_error

pytestmark = TIMED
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


def token_attention(pixels, width, heads):
    return half(1, pixels, width), half(1, 77, width), random(1, 77).sigmoid(), heads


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


def time_kernel(benchmark, job, name, inputs, *, graphed):
    def first(outputs):
        return outputs[0] if isinstance(outputs, tuple) else outputs

    reference = getattr(operations.REFERENCE, name)
    kinds = {"compiled reference": torch.compile(reference, dynamic=False), "reference": reference}
    if ON_GPU and not (name == "attention_masks" and extension.obstacle(DEVICE)):
        kinds = {"fused": getattr(operations.fused(DEVICE), name), **kinds}
    runs = {kind: partial(function, *inputs) for kind, function in kinds.items()}
    for run in runs.values():
        run()
    repeats, calls = (20, 50) if ON_GPU else (4, 1)
    outputs = race(benchmark, job, runs, repeats=repeats, calls=calls, graphed=graphed)
    expected = first(
        reference(*(x.float() if torch.is_tensor(x) and x.dtype == torch.float16 else x for x in inputs))
    )
    for output in map(first, outputs.values()):
        # A mask's pixel that lies on the threshold may fall either way.
        assert relative_error(output, expected) < (5e-2 if output.dtype == torch.bool else 2e-3)


@pytest.mark.parametrize("way", ["launched", pytest.param("graphed", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GUIDANCE)
def test_guidance_kernel(benchmark, name, way):
    time_kernel(benchmark, f"{name} {way}", name, GUIDANCE[name](), graphed=way == "graphed")


@pytest.mark.parametrize("shape", NETWORK)
def test_network_kernel(benchmark, shape):
    time_kernel(benchmark, shape, shape.partition("-")[0], NETWORK[shape](), graphed=ON_GPU)
