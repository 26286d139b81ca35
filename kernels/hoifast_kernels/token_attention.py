"""The share of each position's cross-attention that goes to chosen tokens. No attention matrix is stored.

out[position] = mean over heads of Σ_token chosen[token] · softmax(q·k / √d)[token]
"""

from __future__ import annotations

import torch
from torch import Tensor

from hoifast_kernels import attention
from hoifast_kernels.language import cdiv, jit, power_of_two, tl

BLOCK, BLOCK_D = 32, 32


def reference(
    query: Tensor,  # [B, positions, heads · d], perhaps a strided view, like `key`
    key: Tensor,  # [B, tokens, heads · d]
    chosen: Tensor,  # [B, tokens], fp32
    heads: int,
) -> Tensor:  # [B, positions], fp32
    """It is attention itself, with `chosen` for values."""
    values = chosen[..., None].expand(key.shape).contiguous()
    return attention.reference(query.float(), key.float(), values, heads).mean(-1)


@jit
def _token_attention(
    query: tl.tensor,
    key: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    query_image: tl.int64,
    query_position: tl.int32,
    key_image: tl.int64,
    key_token: tl.int32,
    positions: tl.int32,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    position, token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_TOKENS)
    query += image * query_image + position[:, None] * query_position
    key += image * key_image + token[:, None] * key_token
    weight = tl.load(chosen + image * TOKENS + token, token < TOKENS, 0.0)
    total = tl.zeros([BLOCK], tl.float32)
    for head in range(HEADS):
        logits = tl.zeros([BLOCK, BLOCK_TOKENS], tl.float32)
        for d0 in range(0, D, BLOCK_D):
            d = d0 + tl.arange(0, BLOCK_D)[None, :]
            q = tl.load(query + head * D + d, (position[:, None] < positions) & (d < D), 0.0)
            k = tl.load(key + head * D + d, (token[:, None] < TOKENS) & (d < D), 0.0)
            logits = tl.dot(q, tl.trans(k), logits, input_precision="ieee")
        logits = tl.where(token[None, :] < TOKENS, logits * D**-0.5, float("-inf"))
        odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        total += tl.sum(odds * weight[None, :], 1) / tl.sum(odds, 1)
    tl.store(out + image * positions + position, total / HEADS, position < positions)


def fused(query: Tensor, key: Tensor, chosen: Tensor, heads: int) -> Tensor:
    batch, positions, width = query.shape
    out = chosen.new_empty(batch, positions)
    _token_attention[cdiv(positions, BLOCK), batch](
        query,
        key,
        chosen.contiguous(),
        out,
        *query.stride()[:2],
        *key.stride()[:2],
        positions,
        TOKENS=key.shape[1],
        HEADS=heads,
        D=width // heads,
        BLOCK=BLOCK,
        BLOCK_TOKENS=max(16, power_of_two(key.shape[1])),
        BLOCK_D=BLOCK_D,
        num_warps=4 if query.dtype != torch.float32 else 8,
    )
    return out
