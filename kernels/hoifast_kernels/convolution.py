"""A convolution with no bias, on NHWC maps. The weight is [out, in, k, k] in channels-last memory."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_kernels import hardware
from hoifast_kernels.language import Candidates, cdiv, jit, power_of_two, tl

BLOCK_K, SUM_BLOCK = 64, 1024
SPLIT_K_PIXELS = 4096  # in the whole batch. More fill the GPU without splitting


class Tiles(NamedTuple):
    pixels: int
    channels: int
    warps: int
    stages: int


TILES = Tiles(128, 64, 4, 4), Tiles(128, 128, 4, 3), Tiles(128, 128, 8, 5), Tiles(256, 128, 8, 4)


def reference(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, padding).permute(0, 2, 3, 1).contiguous()


def fused(x: Tensor, weight: Tensor, stride: int, padding: int, *, benchmark: bool = False) -> Tensor:
    """cuDNN's, called directly so that the process's `cudnn` flags play no part.

    cuDNN picks the kernel by its heuristics. What `benchmark` picks cannot be stored, so every process would
    spend seconds on it, and might round differently.
    """
    y = torch.cudnn_convolution(
        x.permute(0, 3, 1, 2),
        weight,
        padding=(padding, padding),
        stride=(stride, stride),
        dilation=(1, 1),
        groups=1,
        benchmark=benchmark,
        deterministic=True,
        allow_tf32=False,
    )
    return y.permute(0, 2, 3, 1).contiguous()


@jit
def _split_k_convolution(
    x: tl.tensor,  # this and `weight` are TMA descriptors or pointers
    weight: tl.tensor,
    parts: tl.tensor,  # [splits, B, H, W, out_channels]
    batch: tl.int32,
    height: tl.int32,
    width: tl.int32,
    in_channels: tl.int32,
    out_channels: tl.int32,
    IMAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A 3×3 convolution as a matmul over K = 9 · in_channels, of which each program sums one stretch.

    A tile's pixels are a box of IMAGES × ROWS × COLUMNS. Reads beyond the map give zeros: the padding.
    """
    BLOCK_M: tl.constexpr = IMAGES * ROWS * COLUMNS
    box, across, down = tl.program_id(1), tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    image0, row0, column0 = (
        box // (across * down) * IMAGES,
        box // across % down * ROWS,
        box % across * COLUMNS,
    )
    m = tl.arange(0, BLOCK_M)[:, None]
    image, row, column = image0 + m // (ROWS * COLUMNS), row0 + m // COLUMNS % ROWS, column0 + m % COLUMNS
    pixel = (image * height + row) * width + column
    n0 = tl.program_id(0) * BLOCK_N
    n, k = n0 + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]

    part, splits, blocks = tl.program_id(2), tl.num_programs(2), in_channels // BLOCK_K
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(part * 9 * blocks // splits, (part + 1) * 9 * blocks // splits):
        dy, dx, channel = step // blocks // 3 - 1, step // blocks % 3 - 1, step % blocks * BLOCK_K
        if TMA:
            a = x.load([image0, row0 + dy, column0 + dx, channel]).reshape(BLOCK_M, BLOCK_K)
            b = weight.load([n0, step * BLOCK_K])
        else:
            seen = (image < batch) & (row + dy >= 0) & (row + dy < height)
            seen &= (column + dx >= 0) & (column + dx < width)
            a = tl.load(x + (pixel + dy * width + dx) * in_channels + channel + k, seen, 0.0)
            b = tl.load(
                weight + n[:, None] * 9 * in_channels + step * BLOCK_K + k, n[:, None] < out_channels, 0.0
            )
        total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    inside = (image < batch) & (row < height) & (column < width) & (n[None, :] < out_channels)
    tl.store(parts + (part * batch * height * width + pixel) * out_channels + n[None, :], total, inside)


@jit
def _sum_parts(
    parts: tl.tensor, out: tl.tensor, size: tl.int32, splits: tl.int32, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for part in range(splits):
        total += tl.load(parts + part * size + index, index < size, 0.0)
    tl.store(out + index, total, index < size)


def split_k(x: Tensor, weight: Tensor, stride: int, padding: int, *, tiles: Tiles) -> Tensor:
    """For maps too small to fill the GPU. The parts are summed with no atomics, so results repeat."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, matrix = x.contiguous(), weight.permute(0, 2, 3, 1).flatten(1).contiguous()
    batch, height, width, _ = x.shape
    columns = min(power_of_two(width), tiles.pixels)
    rows = min(power_of_two(height), tiles.pixels // columns)
    images = tiles.pixels // (rows * columns)
    across, boxes = (
        cdiv(len(weight), tiles.channels),
        cdiv(batch, images) * cdiv(height, rows) * cdiv(width, columns),
    )
    splits = max(
        1, min(hardware.multiprocessors(x.device) // (across * boxes), matrix.shape[1] // (4 * BLOCK_K))
    )
    out = x.new_empty(batch, height, width, len(weight))
    parts = out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)
    tma = hardware.has_tma(x.device)
    _split_k_convolution[across, boxes, splits](
        TensorDescriptor.from_tensor(x, [images, rows, columns, BLOCK_K]) if tma else x,
        TensorDescriptor.from_tensor(matrix, [tiles.channels, BLOCK_K]) if tma else matrix,
        parts,
        *x.shape,
        len(weight),
        IMAGES=images,
        ROWS=rows,
        COLUMNS=columns,
        BLOCK_N=tiles.channels,
        BLOCK_K=BLOCK_K,
        TMA=tma,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if splits > 1:
        _sum_parts[(cdiv(out.numel(), SUM_BLOCK),)](parts, out, out.numel(), splits, BLOCK=SUM_BLOCK)
    return out


def candidates(x: Tensor, weight: Tensor, stride: int, padding: int) -> Candidates:
    plain = (*weight.shape[2:], stride, padding) == (3, 3, 1, 1) and x.shape[3] % BLOCK_K == 0
    if not plain or x.element_size() > 2 or x.shape[:3].numel() > SPLIT_K_PIXELS:
        return {}
    return {f"split-K {tiles}": partial(split_k, tiles=tiles) for tiles in TILES}
