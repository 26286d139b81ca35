"""GeCHO's networks: the ControlNet that steers an inpainting U-Net, and the attention that places objects."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast_engines.networks.conditioning import Conditioning
from hoifast_engines.networks.convolutional import Convolution
from hoifast_engines.networks.lowering import Lowering, Projections, require
from hoifast_engines.networks.transformer import Taps
from hoifast_engines.networks.unet import SUPPORTED, Descent, UNet
from hoifast_kernels.operations import REFERENCE, Operations

TOKEN_LEVEL, PROMPT_LEVEL = 1, 2  # half and a quarter of the latent's size
CONTROLNET_ONLY: dict[str, list[Any]] = {
    "addition_embed_type": [None],
    "global_pool_conditions": [False],
    "transformer_layers_per_block": [1],
}


class Biased(Convolution):
    def __init__(self, to: Lowering, source: Any) -> None:
        super().__init__(to, source)
        self.bias = to.rounded(self.carry)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        return super().forward(ops, x) + self.bias


class MaskEmbedding(nn.Module):
    def __init__(self, to: Lowering, controlnet: Any) -> None:
        super().__init__()
        source, self.dtype = controlnet.controlnet_cond_embedding, to.dtype
        self.entry, self.exit = Biased(to, source.conv_in), Biased(to, source.conv_out)
        self.entry.weight = to.rounded(to.read(source.conv_in.weight).sum(1, keepdim=True))  # R = G = B
        self.blocks = nn.ModuleList(Biased(to, block) for block in source.blocks)

    def forward(self, masks: Tensor, ops: Operations = REFERENCE) -> tuple[Tensor]:
        """fp32 [N, H, W, 1] to the hint [N, h, w, C] that the ControlNet adds to its first map."""
        x = masks.to(self.dtype)
        for layer in (self.entry, *self.blocks):
            x = F.silu(layer(ops, x))
        return (self.exit(ops, x),)


class Outlet(nn.Module):
    """One of the ControlNet's zero convolutions, times its weight in guess mode."""

    def __init__(self, to: Lowering, source: Any, carry: Tensor, scale: float) -> None:
        super().__init__()
        weight = to.matrix(source)
        self.weight, self.bias = (
            to.rounded(scale * weight),
            to.rounded(scale * (weight @ carry + to.bias(source))),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class ControlNet(Descent):
    def __init__(self, to: Lowering, source: Any) -> None:
        shared = {name: allowed for name, allowed in SUPPORTED.items() if name in source.config}
        require("ControlNet", source.config, shared | CONTROLNET_ONLY)
        time, text = Projections(torch.float32), Projections(to.dtype)
        super().__init__(to, source, time, text)
        self.channels: int = source.config.in_channels
        layers = [*source.controlnet_down_blocks, source.controlnet_mid_block]
        scales = [10 ** (k / (len(layers) - 1) - 1) for k in range(len(layers))]  # from 0.1 to 1
        self.outlets = nn.ModuleList(
            Outlet(to, *each) for each in zip(layers, self.carries(), scales, strict=True)
        )
        self.conditioning = Conditioning(to, source, time, text)

    def forward(
        self, ops: Operations, latents: Tensor, times: Tensor, contexts: Tensor, hints: Tensor
    ) -> list[Tensor]:
        """A residual for each map of the U-Net's descent. Of `latents` it reads only the noisy one."""
        x = self.entry(ops, latents[..., : self.channels].to(hints.dtype).contiguous()) + hints
        maps = self.descend(ops, x, times, contexts)
        return [outlet(x) for outlet, x in zip(self.outlets, maps, strict=True)]


def _reader(ops: Operations, chosen: Tensor, found: list[Tensor]) -> Taps:
    """Adds to `found` each layer's attention to the `chosen` tokens of every latent's last prompt."""

    def tap(query: Tensor, key: Tensor, heads: int) -> None:
        q, k = (x.unflatten(0, (chosen.shape[0], -1))[:, -1] for x in (query.flatten(1, 2), key))
        found.append(ops.token_attention(q, k, chosen, heads).unflatten(1, query.shape[1:3]))

    return Taps(cross_attn=tap)


class ControlledUNet(nn.Module):
    """Both networks as one, so that no residual leaves a graph."""

    def __init__(self, unet: UNet, controlnet: ControlNet) -> None:
        super().__init__()
        self.unet, self.controlnet = unet, controlnet

    def forward(
        self,
        latents: Tensor,  # these three are the U-Net's
        times: Tensor,
        contexts: Tensor,
        control_times: Tensor,  # [N, T'] and [N, 1, tokens, D'], from the ControlNet's conditioning
        control_contexts: Tensor,
        hints: Tensor,  # from `MaskEmbedding`
        strengths: Tensor,  # [N, K], fp32: how much of the residuals each prompt's branch gets
        chosen: Tensor,  # [N, tokens], fp32: 1 at the object's tokens in the last prompt
        ops: Operations = REFERENCE,
    ) -> tuple[Tensor, Tensor]:
        """The U-Net's output, and Token-Attention's maps [N, layers, h/2, w/2]."""
        residuals = self.controlnet(ops, latents, control_times, control_contexts, hints)
        strengths = strengths.to(hints.dtype)[..., None, None, None]

        def adjust(maps: list[Tensor]) -> list[Tensor]:
            # A map that the prompts still share is fanned out by this same sum.
            return [
                torch.addcmul(x.unflatten(0, (hints.shape[0], -1)), strengths, residual[:, None]).flatten(
                    0, 1
                )
                for x, residual in zip(maps, residuals, strict=True)
            ]

        found: list[Tensor] = []
        (outputs,) = self.unet(
            latents, times, contexts, ops, {TOKEN_LEVEL: _reader(ops, chosen, found)}, adjust
        )
        return outputs, torch.stack(found, 1)


class ObjectAttention(nn.Module):
    """Prompt-Attention's extra branch. It stops at the last layer that is read."""

    def __init__(self, unet: UNet) -> None:
        super().__init__()
        self.unet = unet

    def forward(
        self, latents: Tensor, times: Tensor, contexts: Tensor, chosen: Tensor, ops: Operations = REFERENCE
    ) -> tuple[Tensor]:
        """With the object's name for `contexts` [N, 1, tokens, D], it gives [N, layers, h/4, w/4]."""
        found: list[Tensor] = []
        unet, taps = self.unet, {PROMPT_LEVEL: _reader(ops, chosen, found)}
        maps = unet.descend(ops, unet.entry(ops, latents.to(contexts.dtype)), times, contexts, taps)
        unet.ascend(ops, maps, times, contexts, taps, PROMPT_LEVEL)
        return (torch.stack(found, 1),)


def require_attention(unet_config: Any) -> None:
    blocks = list(unet_config.down_block_types) + ["none"] * PROMPT_LEVEL
    for level in TOKEN_LEVEL, PROMPT_LEVEL:
        name = f"down_block_types[{level}]"
        require("inpainting U-Net", {name: blocks[level]}, {name: ["CrossAttnDownBlock2D"]})
