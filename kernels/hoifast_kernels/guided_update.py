"""All guidance terms and the sampler's update, in one launch. `Coefficients` states the formulas."""

from __future__ import annotations

import torch
from torch import Tensor

from hoifast_kernels import coefficients
from hoifast_kernels.language import cdiv, jit, tl

BLOCK = 512


def reference(
    latents: Tensor,  # [B, h, w, C], fp32 like the rest
    outputs: Tensor,  # [B, 2, h, w, C]: the U-Net's, unconditional then conditional
    table: Tensor,  # [B, fields] of `Coefficients`
    degraded: Tensor | None = None,  # [B, 2, h, w, C]: x̌ for each mask
    degraded_outputs: Tensor | None = None,  # and the U-Net's outputs there
    replay_term: Tensor | None = None,  # [B, h, w, C]: an earlier pass's term, to replay
    previous: Tensor | None = None,  # the previous step's x̂₀
    step_noise: Tensor | None = None,  # fresh noise
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the next latents, x̂₀, and the total term that was added to classifier-free guidance."""
    c = coefficients.unpack(table)
    unconditional, conditional = outputs.unbind(1)
    term = torch.zeros_like(latents) if replay_term is None else replay_term
    if degraded is not None and degraded_outputs is not None:
        for k, weight in enumerate((c.first_weight, c.second_weight)):
            gap = c.from_output * (unconditional - degraded_outputs[:, k])
            term = term + weight * (gap + c.from_latent * (latents - degraded[:, k]))
    output = unconditional + c.guidance * (conditional - unconditional)
    epsilon = c.from_output * output + c.from_latent * latents + term
    clean = (latents - c.noise * epsilon) / c.signal
    following = c.of_clean * clean + c.of_epsilon * epsilon
    if previous is not None:
        following = following + c.of_previous * previous
    if step_noise is not None:
        following = following + c.of_step_noise * step_noise
    return following, clean, term


@jit
def _guided_update(
    latents: tl.tensor,
    outputs: tl.tensor,
    table: tl.tensor,
    degraded: tl.tensor,
    degraded_outputs: tl.tensor,
    replay_term: tl.tensor,
    previous: tl.tensor,
    step_noise: tl.tensor,
    out_following: tl.tensor,
    out_clean: tl.tensor,
    out_term: tl.tensor,
    size: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(1)
    c = coefficients.load(table, image)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    single, pair = image * size + index, image * 2 * size + index
    x = tl.load(latents + single, inside, 0.0)
    unconditional = tl.load(outputs + pair, inside, 0.0)
    conditional = tl.load(outputs + pair + size, inside, 0.0)

    term = tl.zeros([BLOCK], tl.float32)
    if replay_term is not None:
        term = tl.load(replay_term + single, inside, 0.0)
    if degraded is not None:
        for k in tl.static_range(2):
            # Differences come first, so that an empty mask adds exactly zero.
            gap = c.from_output * (unconditional - tl.load(degraded_outputs + pair + k * size, inside, 0.0))
            gap += c.from_latent * (x - tl.load(degraded + pair + k * size, inside, 0.0))
            term += (c.second_weight if k else c.first_weight) * gap
    output = unconditional + c.guidance * (conditional - unconditional)
    epsilon = c.from_output * output + c.from_latent * x + term
    clean = (x - c.noise * epsilon) / c.signal
    following = c.of_clean * clean + c.of_epsilon * epsilon
    if previous is not None:
        following += c.of_previous * tl.load(previous + single, inside, 0.0)
    if step_noise is not None:
        following += c.of_step_noise * tl.load(step_noise + single, inside, 0.0)
    tl.store(out_following + single, following, inside)
    tl.store(out_clean + single, clean, inside)
    tl.store(out_term + single, term, inside)


def fused(
    latents: Tensor,
    outputs: Tensor,
    table: Tensor,
    degraded: Tensor | None = None,
    degraded_outputs: Tensor | None = None,
    replay_term: Tensor | None = None,
    previous: Tensor | None = None,
    step_noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = (latents, outputs, table, degraded, degraded_outputs, replay_term, previous, step_noise)
    following, clean, term = (latents.new_empty(latents.shape) for _ in range(3))
    size = latents[0].numel()
    _guided_update[cdiv(size, BLOCK), len(latents)](
        *(None if tensor is None else tensor.contiguous() for tensor in inputs),
        following,
        clean,
        term,
        size,
        BLOCK=BLOCK,
    )
    return following, clean, term
