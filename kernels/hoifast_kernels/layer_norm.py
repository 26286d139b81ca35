"""LayerNorm(x + shift) with no scale or bias: those are folded into the weight that follows."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_kernels.language import Candidates, cdiv, jit, power_of_two, tl


class Tiles(NamedTuple):
    elements: int
    warps: int


DEFAULT_TILES, OTHER_TILES = Tiles(2048, 4), (Tiles(1024, 2), Tiles(8192, 8))


def reference(x: Tensor, shift: Tensor, eps: float) -> Tensor:
    """`x` is [..., C] and `shift` fp32 [C]."""
    return F.layer_norm(x + shift, shift.shape, eps=eps).to(x.dtype)


@jit
def _layer_norm(
    x: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    inside = (row < rows) & (channel < C)
    y = tl.load(x + row * C + channel, inside, 0.0).to(tl.float32)
    y += tl.load(shift + channel, channel < C, 0.0)
    y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / C, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / C + eps)
    tl.store(out + row * C + channel, y, inside)


def fused(x: Tensor, shift: Tensor, eps: float, *, tiles: Tiles = DEFAULT_TILES) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    channels = x.shape[-1]
    rows, block_c = x.numel() // channels, power_of_two(channels)
    block_rows = cdiv(tiles.elements, block_c)
    _layer_norm[(cdiv(rows, block_rows),)](
        x, shift, out, rows, eps, C=channels, BLOCK_ROWS=block_rows, BLOCK_C=block_c, num_warps=tiles.warps
    )
    return out


def candidates(x: Tensor, shift: Tensor, eps: float) -> Candidates:
    return {str(tiles): partial(fused, tiles=tiles) for tiles in OTHER_TILES}
