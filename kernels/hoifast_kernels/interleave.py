"""Weaves the four phases of an upsampling convolution into one map of twice the size.

out[2i + a, 2j + b, c] = phases[i + a, j + b, (2a + b)·C + c]
"""

from __future__ import annotations

import torch
from torch import Tensor

from hoifast_kernels.language import cdiv, jit, tl

BLOCK = 2048


def reference(phases: Tensor) -> Tensor:
    """[B, H + 1, W + 1, 4C] to [B, 2H, 2W, C]."""
    height, width = phases.shape[1] - 1, phases.shape[2] - 1
    parts = phases.chunk(4, -1)
    rows = [
        torch.stack([parts[2 * a + b][:, a : a + height, b : b + width] for b in (0, 1)], 3) for a in (0, 1)
    ]
    return torch.stack(rows, 2).reshape(phases.shape[0], 2 * height, 2 * width, -1)


@jit
def _interleave(
    phases: tl.tensor, out: tl.tensor, height: tl.int32, width: tl.int32, C: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program copies a stretch of one output row."""
    y, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, channel = index // C, index % C
    inside = index < 2 * width * C
    source_row = phases + (image * (height + 1) + (y + 1) // 2) * (width + 1) * 4 * C
    values = tl.load(source_row + ((x + 1) // 2 * 4 + y % 2 * 2 + x % 2) * C + channel, inside)
    tl.store(out + (image * 2 * height + y) * 2 * width * C + index, values, inside)


def fused(phases: Tensor) -> Tensor:
    batch, height, width = len(phases), phases.shape[1] - 1, phases.shape[2] - 1
    channels = phases.shape[3] // 4
    out = phases.new_empty(batch, 2 * height, 2 * width, channels)
    _interleave[cdiv(2 * width * channels, BLOCK), 2 * height, batch](
        phases.contiguous(), out, height, width, C=channels, BLOCK=BLOCK
    )
    return out
