"""Each kernel and its reference against torch's own layer in fp64. Without a GPU, Triton interprets them."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from hoifast_kernels import (
    add_linear,
    attention,
    convolution,
    geglu,
    group_norm,
    hardware,
    interleave,
    layer_norm,
)
from tests.kernels.cases import drawn
from tests.support.compare import DEVICE, random, relative_error

pytest.importorskip("triton")

LIMITS = {torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
gpu = pytest.mark.gpu


def with_candidates(module, kind, *arguments):
    """Every function that the tuner could choose is held to the same limit."""
    if kind == "reference":
        return [module.reference]
    return [module.fused, *module.candidates(*arguments).values()]


@pytest.fixture(params=["pointers", "tma"])
def loads(request, monkeypatch):
    if request.param == "tma" and DEVICE.type == "cuda" and not hardware.has_tma(DEVICE):
        pytest.skip("this GPU has no TMA")
    monkeypatch.setattr(hardware, "has_tma", lambda _: request.param == "tma")


def on_gpu(*values):
    return pytest.param(*values, marks=gpu)


@pytest.fixture(params=[torch.float32, torch.float16, on_gpu(torch.bfloat16)], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=["reference", "fused"])
def kind(request):
    return request.param


@pytest.mark.parametrize(
    ("batch", "size", "c1", "c2", "groups", "silu"),
    [
        (2, (5, 7), 40, 0, 4, True),
        (1, (1, 1), 16, 16, 2, False),
        (2, (20, 17), 160, 80, 4, True),  # a group across the seam, and several tiles
        (2, (33, 35), 40, 20, 6, True),  # two launches, with a short last chunk
        (1, (40, 30), 12, 0, 3, False),
        (1, (18, 17), 8, 12, 2, True),
        on_gpu(2, (64, 64), 640, 320, 32, True),
        on_gpu(2, (32, 32), 1280, 640, 32, True),
        on_gpu(3, (65, 97), 320, 0, 32, False),
        on_gpu(1, (512, 512), 128, 0, 32, True),
    ],
)
def test_group_norm_matches_pytorch(kind, dtype, batch, size, c1, c2, groups, silu):
    whole = random(batch, *size, c1 + c2, dtype=dtype) * 2 + 1
    x, skip = whole[..., :c1].contiguous(), whole[..., c1:].contiguous() if c2 else None
    weight, bias = random(2, c1 + c2)
    table = random(2 * batch, 3 + c1 + c2)
    for shift in table[::2, 3:], table[:1, 3:]:  # a strided view with a row an image, and one row for all
        y = (whole.double() + shift[:, None, None]).permute(0, 3, 1, 2)
        y = F.group_norm(y, groups, weight.double(), bias.double(), 1e-3).permute(0, 2, 3, 1)
        quick = DEVICE.type == "cuda" or c1 == 8  # the interpreter takes seconds for small tiles
        for function in with_candidates(group_norm, kind, x)[: None if quick else 1]:
            actual = function(x, skip, shift, weight, bias, groups, 1e-3, silu)
            assert actual.dtype == dtype
            assert relative_error(actual, F.silu(y) if silu else y) < LIMITS[dtype]


@pytest.mark.parametrize("side", [4, 40])
def test_group_norm_takes_values_whose_squares_overflow_fp16(kind, side):
    x = random(1, side, side, 8, dtype=torch.float16) * 1e4
    ones = torch.ones(8, device=DEVICE)
    y = getattr(group_norm, kind)(x, None, 0 * ones[None], ones, 0 * ones, 1, 1e-6, False)
    assert y.float().std(correction=0).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("shape", [(2, 7, 320), (1, 3, 1280), (3, 50, 24), on_gpu((2, 4096, 320))], ids=str)
def test_layer_norm_matches_pytorch(kind, dtype, shape):
    x, shift = random(*shape, dtype=dtype) + 3, random(shape[-1])
    expected = F.layer_norm(x.double() + shift, shape[-1:], eps=1e-3)
    for function in with_candidates(layer_norm, kind, x, shift, 1e-3):
        assert relative_error(function(x, shift, 1e-3), expected) < LIMITS[dtype]


@pytest.mark.parametrize(
    ("rows", "k", "n"),
    [(70, 72, 96), (3, 20, 8), (3, 136, 8), on_gpu(4096, 320, 1280), on_gpu(117, 1280, 5120)],
)
def test_geglu_matches_pytorch(loads, dtype, rows, k, n):
    x, bias = random(2, rows, k, dtype=dtype), random(2 * n, dtype=dtype)
    weight, appended = random(2 * n, k, dtype=dtype) * k**-0.5, random(2, rows, k, seed=1, dtype=dtype)
    value, gate = F.linear(x.double(), weight.double(), bias.double()).chunk(2, -1)
    for function in with_candidates(geglu, "fused", x):  # the reference is one of them
        actual = function(x, weight, bias)
        assert relative_error(actual, value * F.gelu(gate)) < LIMITS[dtype]
        assert torch.equal(function(x, weight, bias, appended), torch.cat([actual, appended], -1))


@pytest.mark.parametrize(("height", "width", "channels"), [(1, 1, 8), (3, 5, 328), on_gpu(256, 256, 256)])
def test_interleave_matches_pytorch(kind, height, width, channels):
    phases = random(2, height + 1, width + 1, 4 * channels, dtype=torch.float16)
    planes = phases.unflatten(-1, (4, channels)).permute(0, 4, 3, 1, 2).flatten(1, 2)
    # Pixel shuffling puts phase (a, b) of pixel (i, j) at (2i + a, 2j + b). Odd places want the next one's.
    rows, columns = (torch.arange(2 * n) + 2 * (torch.arange(2 * n) % 2) for n in (height, width))
    expected = F.pixel_shuffle(planes, 2)[:, :, rows][..., columns].permute(0, 2, 3, 1)
    assert torch.equal(getattr(interleave, kind)(phases), expected)


def test_add_linear_matches_pytorch(kind, dtype):
    residual, x, weight = (
        random(2, 3, 5, 16, dtype=dtype),
        random(2, 15, 24, dtype=dtype),
        random(16, 24, dtype=dtype),
    )
    expected = residual.double() + (x.double() @ weight.double().T).view(residual.shape)
    assert relative_error(getattr(add_linear, kind)(residual, x, weight), expected) < LIMITS[dtype]


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "size"),
    [(30, 77, 2, 40), on_gpu(4096, 4096, 8, 40), on_gpu(117, 77, 8, 160), on_gpu(1024, 1024, 1, 512)],
)
def test_attention_on_strided_views_matches_pytorch(kind, dtype, queries, keys, heads, size):
    query = random(2, queries, 3 * heads * size, dtype=dtype).chunk(3, -1)[1]
    _, key, value = random(2, keys, 3 * heads * size, seed=1, dtype=dtype).chunk(3, -1)
    q, k, v = (x.double().unflatten(-1, (heads, size)) for x in (query, key, value))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * size**-0.5).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)
    for function in with_candidates(attention, kind, query, key, value, heads):
        assert relative_error(function(query, key, value, heads), expected) < LIMITS[dtype]


def convolution_error(function, x, channels, taps=3, stride=1):
    weight = random(channels, x.shape[3], taps, taps, dtype=x.dtype).contiguous(
        memory_format=torch.channels_last
    )
    expected = F.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), None, stride, 1).permute(0, 2, 3, 1)
    return relative_error(function(x, weight, stride, 1), expected)


@gpu
@pytest.mark.parametrize(("channels", "taps", "stride"), [(4, 3, 1), (320, 3, 2), (320, 2, 1)])
def test_convolution_matches_pytorch(dtype, channels, taps, stride):
    x = random(2, 33, 20, channels, dtype=dtype)
    assert convolution_error(convolution.fused, x, 64, taps, stride) < max(LIMITS[dtype], 1e-5)


@drawn(
    7,
    ((1, 1, 1, 64), 4, convolution.TILES[0], 1),
    ((1, 2, 131, 64), 4, convolution.TILES[0], 132),  # wider than a tile
    shape=list(product(range(1, 4), range(1, 14), range(1, 14), [64, 128])),
    channels=[4, 72],
    tiles=convolution.TILES[:2],
    multiprocessors=[1, 7, 132],
)
def test_split_k_convolution_on_any_small_map(loads, monkeypatch, shape, channels, tiles, multiprocessors):
    monkeypatch.setattr(hardware, "multiprocessors", lambda _: multiprocessors)
    x = random(*shape, dtype=torch.float16)
    assert convolution_error(partial(convolution.split_k, tiles=tiles), x, channels) < LIMITS[torch.float16]


@gpu
@pytest.mark.parametrize("shape", [(2, 8, 8, 2560), (1, 16, 24, 1280), (4, 32, 32, 640)], ids=str)
def test_split_k_convolution_at_full_size(loads, shape):
    x, largest = random(*shape, dtype=torch.float16), torch.cuda.get_device_capability() == (9, 0)
    for tiles in convolution.TILES[: None if largest else 2]:  # the others may not fit in shared memory
        assert convolution_error(partial(convolution.split_k, tiles=tiles), x, 1280) < LIMITS[torch.float16]


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "dtype", "offered"),
    [
        ((2, 32, 32, 640), 3, 1, torch.float16, True),
        ((2, 32, 32, 640), 3, 1, torch.float32, False),
        ((2, 32, 32, 640), 3, 2, torch.float16, False),
        ((2, 32, 32, 640), 2, 1, torch.float16, False),
        ((2, 32, 32, 4), 3, 1, torch.float16, False),
        ((2, 64, 64, 320), 3, 1, torch.float16, False),
    ],
)
def test_split_k_is_offered_only_where_it_applies(shape, taps, stride, dtype, offered):
    x, weight = torch.empty(shape, dtype=dtype), torch.empty(8, shape[3], taps, taps)
    assert bool(convolution.candidates(x, weight, stride, 1)) == offered
