"""The U-Net's attention block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast_engines.networks.convolutional import GroupNorm
from hoifast_engines.networks.lowering import Lowering, Projections
from hoifast_kernels.operations import Operations

# Is shown an attention layer's queries [B, H, W, C], its keys [B, tokens, C] and its number of heads.
Tap = Callable[[Tensor, Tensor, int], None]


class Taps(NamedTuple):
    self_attn: Tap | None = None
    cross_attn: Tap | None = None


UNTAPPED = Taps()


def fan_out(x: Tensor, rows: int) -> Tensor:
    """Repeats each row for every prompt of its latent, unless that is already done."""
    if x.shape[0] == rows:
        return x
    return x[:, None].expand(-1, rows // x.shape[0], *x.shape[1:]).contiguous().flatten(0, 1)


class Branch(nn.Module):
    """h + outer(f(inner(LayerNorm(h)))), with the norm's scale and bias folded into `inner`."""

    def __init__(
        self, to: Lowering, norm: Any, inner: list[Any], outer: Any, carry: Tensor, merged: bool = False
    ) -> None:
        super().__init__()
        weight = torch.cat([to.matrix(layer) for layer in inner])
        bias = torch.cat([to.bias(layer) for layer in inner])
        self.shift, self.eps = to.exact(carry), norm.eps
        self.weight = to.rounded(weight * to.read(norm.weight))
        self.bias = to.rounded(bias + weight @ to.read(norm.bias))
        if not merged:
            self.outer = to.rounded(outer.weight)
        self.carry = carry + to.bias(outer)

    def normalised(self, ops: Operations, h: Tensor) -> Tensor:
        return ops.layer_norm(h, self.shift, self.eps)

    def projected(self, ops: Operations, h: Tensor) -> Tensor:
        return F.linear(self.normalised(ops, h), self.weight, self.bias)


class Block(nn.Module):
    """Self-attention, cross-attention and the feed-forward layer.

    If `merged`, the caller applies the feed-forward layer's output weight, and gets [gated, h] for that.
    """

    def __init__(self, to: Lowering, source: Any, carry: Tensor, text: Projections, *, merged: bool) -> None:
        super().__init__()
        own, cross, (gate, _, output) = source.attn1, source.attn2, source.ff.net
        self.heads = own.heads
        self.self_attn = Branch(to, source.norm1, [own.to_q, own.to_k, own.to_v], own.to_out[0], carry)
        self.cross_attn = Branch(to, source.norm2, [cross.to_q], cross.to_out[0], self.self_attn.carry)
        self.feed_forward = Branch(to, source.norm3, [gate.proj], output, self.cross_attn.carry, merged)
        self.keys = text.add(to.matrix(cross.to_k), to.bias(cross.to_k))
        self.values = text.add(to.matrix(cross.to_v), to.bias(cross.to_v))
        self.carry, self.merged = self.feed_forward.carry, merged

    def forward(self, ops: Operations, h: Tensor, size: torch.Size, context: Tensor, taps: Taps) -> Tensor:
        """`h` [rows, H·W, C] is given up, and `size` is (H, W). The result has a row for each prompt."""
        query, key, value = self.self_attn.projected(ops, h).chunk(3, -1)
        if taps.self_attn is not None:
            taps.self_attn(query.unflatten(1, size), key, self.heads)
        h = ops.add_linear(h, ops.attention(query, key, value, self.heads), self.self_attn.outer)

        # No prompt has been read until the first block gets here, so a latent's prompts share that work.
        h = fan_out(h, context.shape[0])
        query, key = self.cross_attn.projected(ops, h), context[..., self.keys]
        if taps.cross_attn is not None:
            taps.cross_attn(query.unflatten(1, size), key, self.heads)
        attended = ops.attention(query, key, context[..., self.values], self.heads)
        h = ops.add_linear(h, attended, self.cross_attn.outer)

        gate = self.feed_forward
        if self.merged:
            return ops.geglu(gate.normalised(ops, h), gate.weight, gate.bias, h)
        return ops.add_linear(h, ops.geglu(gate.normalised(ops, h), gate.weight, gate.bias), gate.outer)


class Transformer(nn.Module):
    def __init__(self, to: Lowering, source: Any, carry: Tensor, text: Projections) -> None:
        super().__init__()
        self.norm = GroupNorm(to, source.norm, carry, silu=False)
        self.entry, weight = to.rounded(to.matrix(source.proj_in)), to.matrix(source.proj_out)
        # proj_out(h + W·gated) = [proj_out·W, proj_out]·[gated, h]: one matmul for two. It saves a launch and
        # no arithmetic, so a CPU would gain nothing but other rounding.
        merged, last = to.device.type == "cuda", source.transformer_blocks[-1]
        self.exit = to.rounded(
            torch.cat([weight @ to.matrix(last.ff.net[-1]), weight], 1) if merged else weight
        )
        self.blocks, inner = nn.ModuleList(), to.bias(source.proj_in)
        for each in source.transformer_blocks:
            self.blocks.append(block := Block(to, each, inner, text, merged=merged and each is last))
            inner = block.carry
        self.carry = carry + weight @ inner + to.bias(source.proj_out)
        to.done_with(source)

    def forward(self, ops: Operations, x: Tensor, context: Tensor, taps: Taps = UNTAPPED) -> Tensor:
        """`x` [rows, H, W, C] is given up. `context` [B, tokens, D] holds every block's keys and values."""
        h = F.linear(self.norm(ops, x).flatten(1, 2), self.entry)
        for block in self.blocks:
            h, taps = block(ops, h, x.shape[1:3], context, taps), UNTAPPED  # only the first is tapped
        return ops.add_linear(fan_out(x, context.shape[0]), h, self.exit)
