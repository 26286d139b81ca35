"""SiLU(GroupNorm(cat(x, skip) + shift)), without making the concatenation or the sum."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_kernels.language import Candidates, cdiv, jit, power_of_two, tl


class Tiles(NamedTuple):
    launches: int  # one, with a program for each group; or two: partial sums, then apply
    elements: int
    warps: int


SMALL_MAP_TILES, LARGE_MAP_TILES = Tiles(1, 8192, 16), Tiles(2, 4096, 8)
TILES = SMALL_MAP_TILES, Tiles(1, 2048, 4), LARGE_MAP_TILES, Tiles(2, 1024, 4)


def reference(
    x: Tensor,  # [B, H, W, C1]
    skip: Tensor | None,  # [B, H, W, C2]
    shift: Tensor,  # [B or 1, C1 + C2], fp32 like the weight and the bias
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    silu: bool,
) -> Tensor:
    y = (x if skip is None else torch.cat([x, skip], -1)) + shift[:, None, None]
    y = F.group_norm(y.permute(0, 3, 1, 2), groups, weight, bias, eps).permute(0, 2, 3, 1)
    return (F.silu(y) if silu else y).to(x.dtype).contiguous()


@jit
def _load(
    x: tl.tensor,
    skip: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    C1: tl.constexpr,
    C2: tl.constexpr,
) -> tl.tensor:
    """A tile of cat(x, skip). A group may lie across the seam."""
    tile = tl.load(x + pixel * C1 + channel, inside & (channel < C1), 0.0).to(tl.float32)
    if C2 > 0:
        tile += tl.load(skip + pixel * C2 + (channel - C1), inside & (channel >= C1), 0.0).to(tl.float32)
    return tile


@jit
def _group_norm(
    x: tl.tensor,
    skip: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,  # [B, chunks, GROUPS, 2]: sums and sums of squares
    pixels: tl.int32,
    shift_stride: tl.int32,
    eps: tl.float32,
    C1: tl.constexpr,
    C2: tl.constexpr,
    GROUPS: tl.constexpr,
    SILU: tl.constexpr,
    SUM: tl.constexpr,
    APPLY: tl.constexpr,
    CHUNK: tl.constexpr,  # pixels; a multiple of BLOCK_PIXELS
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """A program owns some groups of one chunk of one image. Tiles are [pixel, group, channel in group]."""
    WIDTH: tl.constexpr = (C1 + C2) // GROUPS
    chunk, chunks, image = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    group = tl.program_id(0) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    lane = tl.arange(0, BLOCK_WIDTH)[None, None, :]
    channel = group[None, :, None] * WIDTH + lane
    rows = chunk * CHUNK + tl.arange(0, BLOCK_PIXELS)[:, None, None]
    offset = tl.load(shift + image * shift_stride + channel, lane < WIDTH, 0.0)
    x += image * pixels * C1
    skip += image * pixels * C2
    out += image * pixels * (C1 + C2)

    if SUM:
        sums = tl.zeros([BLOCK_PIXELS, BLOCK_GROUPS, BLOCK_WIDTH], tl.float32)
        squares = tl.zeros([BLOCK_PIXELS, BLOCK_GROUPS, BLOCK_WIDTH], tl.float32)
        for start in range(0, CHUNK, BLOCK_PIXELS):
            inside = (start + rows < pixels) & (lane < WIDTH)
            tile = tl.where(inside, _load(x, skip, start + rows, channel, inside, C1, C2) + offset, 0.0)
            sums += tile
            squares += tile * tile
        total, total_squares = tl.sum(tl.sum(sums, 0), 1), tl.sum(tl.sum(squares, 0), 1)
    else:
        part = tl.arange(0, BLOCK_CHUNKS)[:, None]
        parts = moments + ((image * chunks + part) * GROUPS + group[None, :]) * 2
        total = tl.sum(tl.load(parts, part < chunks, 0.0), 0)
        total_squares = tl.sum(tl.load(parts + 1, part < chunks, 0.0), 0)

    if APPLY:
        # E[x²] − E[x]² cancels in fp32 only long after half-precision input has lost the same digits.
        mean = total / pixels / WIDTH
        variance = tl.maximum(total_squares / pixels / WIDTH - mean * mean, 0.0)
        gain = tl.load(weight + channel, lane < WIDTH, 0.0) * tl.rsqrt(variance + eps)[None, :, None]
        level = tl.load(bias + channel, lane < WIDTH, 0.0) + (offset - mean[None, :, None]) * gain
        for start in range(0, CHUNK, BLOCK_PIXELS):
            inside = (start + rows < pixels) & (lane < WIDTH)
            y = _load(x, skip, start + rows, channel, inside, C1, C2) * gain + level
            if SILU:
                y *= tl.sigmoid(y)
            tl.store(out + (start + rows) * (C1 + C2) + channel, y, inside)
    else:
        own = moments + ((image * chunks + chunk) * GROUPS + group) * 2
        tl.store(own, total)
        tl.store(own + 1, total_squares)


def _default_tiles(pixels: int) -> Tiles:
    return SMALL_MAP_TILES if pixels <= 32 * 32 else LARGE_MAP_TILES


def fused(
    x: Tensor,
    skip: Tensor | None,
    shift: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    silu: bool,
    *,
    tiles: Tiles | None = None,
) -> Tensor:
    """There are no atomics, so results repeat exactly."""
    batch, height, width, c1 = x.shape
    c2 = 0 if skip is None else skip.shape[-1]
    pixels, block_width = height * width, power_of_two((c1 + c2) // groups)
    tiles = tiles or _default_tiles(pixels)
    if tiles.launches == 1:
        phases, block_groups, chunk_pixels = [(True, True)], 1, max(64, power_of_two(pixels))
        block_pixels = min(cdiv(tiles.elements, block_width), chunk_pixels)
    else:
        # Neighbouring groups share a program, so that it reads whole memory sectors.
        phases, block_groups = [(True, False), (False, True)], min(groups & -groups, cdiv(128, block_width))
        block_pixels = cdiv(tiles.elements, block_groups * block_width)
        chunk_pixels = max(tiles.elements // 32, block_pixels, power_of_two(cdiv(pixels, 256)))
    chunks = cdiv(pixels, chunk_pixels)
    out = x.new_empty(batch, height, width, c1 + c2)
    moments = x.new_empty(batch, chunks, groups, 2, dtype=torch.float32)
    for summing, applying in phases:
        _group_norm[groups // block_groups, chunks, batch](
            x.contiguous(),
            x if skip is None else skip.contiguous(),
            shift,
            weight,
            bias,
            out,
            moments,
            pixels,
            shift.stride(0) if len(shift) > 1 else 0,
            eps,
            C1=c1,
            C2=c2,
            GROUPS=groups,
            SILU=silu and applying,
            SUM=summing,
            APPLY=applying,
            CHUNK=chunk_pixels,
            BLOCK_PIXELS=block_pixels,
            BLOCK_GROUPS=block_groups,
            BLOCK_WIDTH=block_width,
            BLOCK_CHUNKS=1 if summing else power_of_two(chunks),
            num_warps=tiles.warps,
        )
    return out


def candidates(x: Tensor, *_: object) -> Candidates:
    pixels = x.shape[1] * x.shape[2]
    fitting = (tiles for tiles in TILES if (pixels <= 64 * 64 if tiles.launches == 1 else pixels > 16 * 16))
    return {str(tiles): partial(fused, tiles=tiles) for tiles in fitting if tiles != _default_tiles(pixels)}
