"""The denoising U-Net."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hoifast_engines.networks.conditioning import Conditioning, PooledConditioning, pooled_width
from hoifast_engines.networks.convolutional import Convolution, Downsample, Head, Resnet, Upsample
from hoifast_engines.networks.lowering import Lowering, Projections, require
from hoifast_engines.networks.transformer import UNTAPPED, Taps, Transformer, fan_out
from hoifast_kernels.attention import split_heads
from hoifast_kernels.operations import REFERENCE, Operations

SUPPORTED: dict[str, list[Any]] = {
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "mid_block_type": ["UNetMidBlock2DCrossAttn"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "act_fn": ["silu", "swish"],
    "addition_embed_type": [None, "text_time"],
    "attention_type": ["default"],
    "center_input_sample": [False],
    "class_embed_type": [None],
    "dual_cross_attention": [False],
    "encoder_hid_dim": [None],
    "flip_sin_to_cos": [True],
    "freq_shift": [0],
    "mid_block_scale_factor": [1],
    "num_class_embeds": [None],
    "only_cross_attention": [False],
    "resnet_time_scale_shift": ["default"],
    "time_embedding_act_fn": [None],
    "time_embedding_type": ["positional"],
    "timestep_post_act": [None],
}
# Taps are given by level: 0 is the latent's own size, 1 is half of it, and so on.
MIDDLE = -1
NO_TAPS: Mapping[int, Taps] = {}


class Stage(nn.Module):
    """A resnet, and the attention block that may follow it."""

    def __init__(
        self,
        to: Lowering,
        block: Any,
        index: int,
        level: int,
        carries: list[Tensor],
        time: Projections,
        text: Projections,
    ) -> None:
        super().__init__()
        self.level, self.resnet = level, Resnet(to, block.resnets[index], carries, time)
        attentions = getattr(block, "attentions", [])
        self.transformer = (
            Transformer(to, attentions[index], self.resnet.carry, text) if index < len(attentions) else None
        )
        self.carry: Tensor = (self.transformer or self.resnet).carry

    def forward(
        self,
        ops: Operations,
        x: Tensor,
        skip: Tensor | None,
        times: Tensor,
        contexts: Tensor,
        taps: Mapping[int, Taps],
    ) -> Tensor:
        x = self.resnet(ops, x, skip, times.unflatten(0, (x.shape[0], -1))[:, 0])
        if self.transformer is None:
            return x
        return self.transformer(ops, x, contexts, taps.get(self.level, UNTAPPED))


class Descent(nn.Module):
    """The way down and the middle block. A ControlNet has a copy of them."""

    def __init__(self, to: Lowering, source: Any, time: Projections, text: Projections) -> None:
        super().__init__()
        self.entry = Convolution(to, source.conv_in)
        down: list[Any] = [self.entry]
        for level, block in enumerate(source.down_blocks):
            for index in range(len(block.resnets)):
                down.append(Stage(to, block, index, level, [down[-1].carry], time, text))
            for sampler in block.downsamplers or []:
                down.append(Downsample(to, sampler, down[-1].carry))
        middle = down[-1:]
        for index in range(len(source.mid_block.resnets)):
            middle.append(Stage(to, source.mid_block, index, MIDDLE, [middle[-1].carry], time, text))
        self.down, self.middle = nn.ModuleList(down[1:]), nn.ModuleList(middle[1:])

    def carries(self) -> list[Any]:
        """Those of the maps that `descend` returns."""
        return [layer.carry for layer in (self.entry, *self.down, self.middle[-1])]

    def descend(
        self, ops: Operations, x: Tensor, times: Tensor, contexts: Tensor, taps: Mapping[int, Taps] = NO_TAPS
    ) -> list[Tensor]:
        """From the entry's output to each skip connection, and last the middle block's output."""
        contexts = contexts.flatten(0, 1)
        times, maps = fan_out(times, contexts.shape[0]), [x]
        for layer in self.down:
            x = layer(ops, x, None, times, contexts, taps) if isinstance(layer, Stage) else layer(ops, x)
            maps.append(x)
        for layer in self.middle:
            x = layer(ops, x, None, times, contexts, taps)
        return [*maps, x]


class UNet(Descent):
    def __init__(self, to: Lowering, source: Any) -> None:
        require("U-Net", source.config, SUPPORTED)
        time, text = Projections(torch.float32), Projections(to.dtype)
        super().__init__(to, source, time, text)
        *skips, carry = self.carries()
        up: list[Stage | Upsample] = []
        for level, block in zip(reversed(range(len(source.up_blocks))), source.up_blocks, strict=True):
            for index in range(len(block.resnets)):
                up.append(Stage(to, block, index, level, [carry, skips.pop()], time, text))
                carry = up[-1].carry
            for sampler in block.upsamplers or []:
                up.append(Upsample(to, sampler, carry))
                carry = up[-1].carry
        self.up, self.head = nn.ModuleList(up), Head(to, source, carry)
        kind = PooledConditioning if pooled_width(source.config) else Conditioning
        self.conditioning = kind(to, source, time, text)

    def ascend(
        self,
        ops: Operations,
        maps: list[Tensor],
        times: Tensor,
        contexts: Tensor,
        taps: Mapping[int, Taps] = NO_TAPS,
        last_level: int = 0,
    ) -> Tensor:
        """From what `descend` returned to the last map of `last_level`."""
        *skips, x = maps
        contexts = contexts.flatten(0, 1)
        times, level = fan_out(times, contexts.shape[0]), MIDDLE
        for layer in self.up:
            if isinstance(layer, Stage):
                x, level = layer(ops, x, fan_out(skips.pop(), x.shape[0]), times, contexts, taps), layer.level
            elif level == last_level:
                break
            else:
                x = layer(ops, x, skips[-1].shape[1:3])
        return x

    def forward(
        self,
        latents: Tensor,  # [N, h, w, channels], fp32
        times: Tensor,  # [N, T], from `conditioning.time`
        contexts: Tensor,  # [N, K, tokens, D], from `conditioning.text`: K prompts for each latent
        ops: Operations = REFERENCE,
        taps: Mapping[int, Taps] = NO_TAPS,
        adjust: Callable[[list[Tensor]], list[Tensor]] = list,  # may change what `descend` returns
    ) -> tuple[Tensor]:  # [N, K, h, w, 4], fp32
        x = self.entry(ops, latents.to(contexts.dtype))
        if isinstance(self.conditioning, PooledConditioning):  # its prompts differ from the first resnet on
            times, contexts = self.conditioning.combine(times, contexts)
            x = fan_out(x, times.shape[0])
        maps = self.descend(ops, x, times, contexts, taps)
        x = self.ascend(ops, adjust(maps), times, contexts, taps)
        return (self.head(ops, x).unflatten(0, (latents.shape[0], -1)),)


class SalientUNet(nn.Module):
    """The U-Net, with the output that self-attention guidance (SAG) needs as well."""

    def __init__(self, unet: UNet) -> None:
        super().__init__()
        self.unet = unet

    def forward(
        self, latents: Tensor, times: Tensor, contexts: Tensor, ops: Operations = REFERENCE
    ) -> tuple[Tensor, Tensor]:
        """Adds the attention that each pixel of the middle block receives, [N, K, h', w']. Its mean is 1."""
        received = []

        def tap(query: Tensor, key: Tensor, heads: int) -> None:
            q, k = (split_heads(x.float(), heads) for x in (query.flatten(1, 2), key))
            attention = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
            totals = attention.mean(1).sum(1).unflatten(1, query.shape[1:3])
            received.append(fan_out(totals, contexts.shape[0] * contexts.shape[1]))

        (outputs,) = self.unet(latents, times, contexts, ops, {MIDDLE: Taps(self_attn=tap)})
        return outputs, received[0].unflatten(0, contexts.shape[:2])
