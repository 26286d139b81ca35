"""GeCHO's two kernels, and their references, against stored matrices and torch's quantile."""

from itertools import product

import pytest
import torch

from hoifast_kernels import object_mask, token_attention
from hoifast_kernels.attention import split_heads
from tests.kernels.cases import drawn
from tests.support.compare import DEVICE, random, relative_error
from tests.support.plain_gecho import mask_from

pytest.importorskip("triton")
KINDS = pytest.mark.parametrize("kind", ["reference", "fused"])
gpu = pytest.mark.gpu


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("queries", "tokens", "heads", "size"),
    [
        (35, 77, 2, 40),
        (4, 9, 3, 8),
        pytest.param(1024, 77, 10, 64, marks=gpu),
        pytest.param(256, 77, 8, 160, marks=gpu),
    ],
)
def test_token_attention_follows_its_formula(kind, dtype, queries, tokens, heads, size):
    query = 3 * random(2, 2, queries, heads * size, dtype=dtype)
    context = random(2, 2, tokens, 3 * heads * size, dtype=dtype)
    query, key = query[:, 1], context[:, 1].chunk(3, -1)[1]  # strided, as in the U-Net
    chosen = (random(2, tokens) > 0.5).float()
    q, k = (split_heads(x.double(), heads) for x in (query, key))
    expected = ((q @ k.mT / size**0.5).softmax(-1) * chosen[:, None, None]).sum(-1).mean(1)
    assert relative_error(getattr(token_attention, kind)(query, key, chosen, heads), expected) < 1e-5


@KINDS
@drawn(20, ((2, 2), 1, 0), grid=list(product(range(2, 13), repeat=2)), zoom=[1, 4], seed=range(100))
def test_object_mask_follows_its_formula(kind, grid, zoom, seed):
    maps, holes = random(2, 3, *grid, seed=seed).exp(), random(2, *(zoom * side for side in grid)) > -1
    expected = mask_from(maps.double().mean(1), holes[:, None].double())[:, 0] > 0
    assert torch.equal(getattr(object_mask, kind)(maps, holes), expected)


@KINDS
@pytest.mark.parametrize(
    ("grid", "pixels"), [((5, 3), (72, 40)), pytest.param((32, 32), (512, 512), marks=gpu)]
)
def test_object_mask_at_uneven_and_full_sizes(kind, grid, pixels):
    maps, holes = random(1, 5, *grid).exp(), random(1, *pixels) > -1
    expected = mask_from(maps.double().mean(1), holes[:, None].double())[:, 0] > 0
    assert expected.any()
    assert torch.equal(getattr(object_mask, kind)(maps, holes), expected)


@KINDS
def test_even_attention_places_nothing(kind):
    holes = torch.ones(1, 8, 8, dtype=torch.bool, device=DEVICE)
    assert not getattr(object_mask, kind)(torch.full((1, 2, 4, 4), 0.25, device=DEVICE), holes).any()
