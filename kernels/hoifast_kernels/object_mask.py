"""GeCHO's object mask from attention maps: average, smooth, threshold, upsample and intersect, in one launch.

A value is over the interpolated 0.9 quantile exactly if it is over the sorted value just below that, so the
threshold is one order statistic.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_kernels.language import cdiv, jit, power_of_two, tl

SIDE, CENTRE = 0.3263, 0.3474  # the separable 3×3 smoothing, which has reflect padding
BLOCK = 2048


def _rank(positions: int) -> int:
    """How many sorted positions come before the threshold."""
    return 9 * (positions - 1) // 10


def reference(
    maps: Tensor,  # [B, layers, h, w], fp32 and not negative; h and w are at least 2
    holes: Tensor,  # [B, H, W], bool: the inpainting mask
) -> Tensor:  # [B, H, W], bool
    padded = F.pad(maps.mean(1), (1, 1, 1, 1), "reflect")
    rows = CENTRE * padded[:, 1:-1] + SIDE * (padded[:, :-2] + padded[:, 2:])
    smooth = CENTRE * rows[..., 1:-1] + SIDE * (rows[..., :-2] + rows[..., 2:])
    threshold = smooth.flatten(1).kthvalue(_rank(smooth[0].numel()) + 1).values
    kept = smooth > threshold[:, None, None]
    for axis in (1, 2):
        pixels = torch.arange(holes.shape[axis], device=maps.device)
        kept = kept.index_select(axis, pixels * smooth.shape[axis] // holes.shape[axis])
    return kept & holes


@jit
def _object_mask(
    maps: tl.tensor,
    holes: tl.tensor,
    out: tl.tensor,
    h: tl.int32,
    w: tl.int32,
    height: tl.int32,
    width: tl.int32,
    rank: tl.int32,
    LAYERS: tl.constexpr,
    SIDE: tl.constexpr,
    CENTRE: tl.constexpr,
    POSITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Every program finds its image's threshold for itself, and then writes one stretch of pixels."""
    image, position = tl.program_id(1), tl.arange(0, POSITIONS)
    inside = position < h * w
    summed = tl.zeros([POSITIONS], tl.float32)  # the threshold scales with it, so it is not divided
    for layer in tl.static_range(LAYERS):
        summed += tl.load(maps + (image * LAYERS + layer) * h * w + position, inside, 0.0)
    y, x = tl.where(inside, position // w, 0), position % w
    above, below = tl.abs(y - 1) * w + x, (h - 1 - tl.abs(h - 2 - y)) * w + x
    summed = CENTRE * summed + SIDE * (tl.gather(summed, above, 0) + tl.gather(summed, below, 0))
    left, right = y * w + tl.abs(x - 1), y * w + w - 1 - tl.abs(w - 2 - x)
    summed = CENTRE * summed + SIDE * (tl.gather(summed, left, 0) + tl.gather(summed, right, 0))

    # Floats that are not negative sort as their bits do, so the threshold is built from its top bit down.
    bits = tl.where(inside, summed.to(tl.int32, bitcast=True), 0x7FFFFFFF)
    threshold = tl.zeros([1], tl.int32)
    for bit in tl.static_range(30, -1, -1):
        trial = threshold | (1 << bit)
        threshold = tl.where(tl.sum((bits < trial).to(tl.int32)) <= rank, trial, threshold)

    wanted = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pixel = tl.minimum(wanted, height * width - 1)
    kept = tl.gather(bits, pixel // width * h // height * w + pixel % width * w // width, 0) > threshold
    place = image * height * width + pixel
    tl.store(out + place, kept & tl.load(holes + place), wanted < height * width)


def fused(maps: Tensor, holes: Tensor) -> Tensor:
    batch, layers, h, w = maps.shape
    out = holes.new_empty(holes.shape)
    _object_mask[cdiv(holes[0].numel(), BLOCK), batch](
        maps.contiguous(),
        holes.contiguous(),
        out,
        h,
        w,
        *holes.shape[1:],
        _rank(h * w),
        LAYERS=layers,
        SIDE=SIDE,
        CENTRE=CENTRE,
        POSITIONS=power_of_two(h * w),
        BLOCK=BLOCK,
        num_warps=8,
    )
    return out
