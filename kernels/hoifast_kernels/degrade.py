"""PIBG's degraded latents: x̂₀, its blur, both masks and the re-noising, in one launch.

x̂₀ = (x_t − √(1−ᾱ)·ε_u) / √ᾱ
x̌  = x_t + √ᾱ · M ⊙ (G(x̂₀) − x̂₀),  G a Gaussian blur with reflect padding
"""

from __future__ import annotations

import torch
from torch import Tensor

from hoifast_kernels import coefficients
from hoifast_kernels.language import cdiv, jit, tl

BLOCK, TAPS = 64, 16


def reference(
    latents: Tensor,  # [B, h, w, C], fp32 like the rest
    outputs: Tensor,  # [B, 2, h, w, C]: the U-Net's, unconditional then conditional
    masks: Tensor,  # [B, 2, h, w], bool
    table: Tensor,  # [B, fields] of `Coefficients`
    radius: int,  # the largest blur radius in the table
) -> Tensor:  # [B, 2, h, w, C]
    c = coefficients.unpack(table)
    clean = (latents - c.noise * (c.from_output * outputs[:, 0] + c.from_latent * latents)) / c.signal
    offsets = torch.arange(-radius, radius + 1, device=latents.device)
    taps = torch.exp(-0.5 * (offsets / c.blur_sigma) ** 2) * (offsets.abs() <= c.blur_radius)
    taps = (taps / taps.sum(-1, keepdim=True))[:, None]
    blurred = clean
    for axis in (1, 2):
        size = latents.shape[axis]
        period = max(2 * size - 2, 1)  # mirrors as often as it takes, so a map may be smaller than the blur
        index = torch.arange(-radius, size + radius, device=latents.device) % period
        padded = blurred.index_select(axis, torch.minimum(index, period - index))
        blurred = (padded.unfold(axis, len(offsets), 1) * taps).sum(-1)
    return latents[:, None] + masks[..., None] * (c.signal * (blurred - clean))[:, None]


@jit
def _mirror(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    period = tl.maximum(2 * size - 2, 1)
    index = tl.abs(index) % period
    return tl.minimum(index, period - index)


@jit
def _tap(offset: tl.tensor, c: coefficients.Coefficients) -> tl.tensor:
    weight = tl.exp(-0.5 * offset * offset / (c.blur_sigma * c.blur_sigma))
    return tl.where(offset * offset <= c.blur_radius * c.blur_radius, weight, 0.0)


@jit
def _scaled_clean(
    latents: tl.tensor, outputs: tl.tensor, index: tl.tensor, c: coefficients.Coefficients
) -> tl.tensor:
    """√ᾱ·x̂₀. The blur is linear, so √ᾱ never has to be divided out."""
    x = tl.load(latents + index)
    return x - c.noise * (c.from_output * tl.load(outputs + index) + c.from_latent * x)


@jit
def _degrade(
    latents: tl.tensor,
    outputs: tl.tensor,
    masks: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each image's radius is read from the table, so a new blur size compiles nothing."""
    image, size = tl.program_id(1), height * width * C
    c = coefficients.load(table, image)
    latents += image * size
    outputs += image * 2 * size
    wanted = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.minimum(wanted, size - 1)  # lanes past the end read the last element and store nothing
    y, x, channel = index // (width * C), index // C % width, index % C

    radius = c.blur_radius.to(tl.int32)
    blurred, total = tl.zeros([BLOCK], tl.float32), tl.zeros([TAPS], tl.float32)
    for dx in range(-radius, radius + 1, TAPS):
        offsets = dx + tl.arange(0, TAPS)
        columns = _mirror(x[:, None] + offsets[None, :], width) * C + channel[:, None]
        window = tl.zeros([BLOCK, TAPS], tl.float32)
        for dy in range(-radius, radius + 1):
            row = _mirror(y + dy, height)[:, None] * width * C
            window += _tap(dy, c) * _scaled_clean(latents, outputs, row + columns, c)
        taps = _tap(offsets, c)
        blurred += tl.sum(window * taps[None, :], 1)
        total += taps
    change = blurred / (tl.sum(total) * tl.sum(total)) - _scaled_clean(latents, outputs, index, c)

    latent = tl.load(latents + index)
    for k in tl.static_range(2):
        masked = tl.load(masks + (image * 2 + k) * height * width + index // C)
        tl.store(
            out + (image * 2 + k) * size + wanted, tl.where(masked, latent + change, latent), wanted < size
        )


def fused(latents: Tensor, outputs: Tensor, masks: Tensor, table: Tensor, radius: int) -> Tensor:
    batch, height, width, channels = latents.shape
    out = latents.new_empty(batch, 2, height, width, channels)
    _degrade[cdiv(height * width * channels, BLOCK), batch](
        *(tensor.contiguous() for tensor in (latents, outputs, masks, table)),
        out,
        height,
        width,
        C=channels,
        TAPS=TAPS,
        BLOCK=BLOCK,
    )
    return out
