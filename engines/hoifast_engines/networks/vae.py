"""The autoencoder between pictures in [−1, 1] and the U-Net's scaled latents."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast_engines.networks.convolutional import Convolution, Downsample, GroupNorm, Head, Resnet, Upsample
from hoifast_engines.networks.lowering import Lowering, require
from hoifast_kernels.operations import REFERENCE, Operations

SUPPORTED: dict[str, list[Any]] = {
    "down_block_types": ["DownEncoderBlock2D"],
    "up_block_types": ["UpDecoderBlock2D"],
    "act_fn": ["silu", "swish"],
    "latents_mean": [None],
    "latents_std": [None],
    "shift_factor": [None, 0],
    "use_post_quant_conv": [True],
    "use_quant_conv": [True],
}


class SelfAttention(nn.Module):
    def __init__(self, to: Lowering, source: Any, carry: Tensor) -> None:
        super().__init__()
        inner = source.to_q, source.to_k, source.to_v
        self.heads = source.heads
        self.norm = GroupNorm(to, source.group_norm, carry, silu=False)
        self.weight = to.rounded(torch.cat([to.matrix(layer) for layer in inner]))
        self.bias = to.rounded(torch.cat([to.bias(layer) for layer in inner]))
        self.outer = to.rounded(source.to_out[0].weight)
        self.carry = carry + to.bias(source.to_out[0])

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        query, key, value = F.linear(self.norm(ops, x).flatten(1, 2), self.weight, self.bias).chunk(3, -1)
        return ops.add_linear(x, ops.attention(query, key, value, self.heads), self.outer)


class Chain(nn.Module):
    """The layers of the encoder or the decoder: a convolution, `blocks` in turn, and the head."""

    def __init__(self, to: Lowering, source: Any, blocks: list[Any]) -> None:
        super().__init__()
        layers: list[Any] = [Convolution(to, source.conv_in)]
        for block in blocks:
            attentions = dict(enumerate(getattr(block, "attentions", [])))
            for index, resnet in enumerate(block.resnets):
                layers.append(Resnet(to, resnet, [layers[-1].carry]))
                if attentions.get(index) is not None:
                    layers.append(SelfAttention(to, attentions[index], layers[-1].carry))
            for kind, name in (Downsample, "downsamplers"), (Upsample, "upsamplers"):
                for sampler in getattr(block, name, None) or []:
                    layers.append(kind(to, sampler, layers[-1].carry))
        self.layers = nn.ModuleList([*layers, Head(to, source, layers[-1].carry)])

    @property
    def dtype(self) -> torch.dtype:
        return next(self.buffers()).dtype  # the first convolution's weight

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        for layer in self.layers:
            x = layer(ops, x)
        return x


def downscaling(config: Any) -> int:
    """The side of a latent pixel in the picture."""
    return 2 ** (len(config.block_out_channels) - 1)


class VaePart(nn.Module):
    """The encoder or the decoder."""

    chain: Chain

    def __init__(self, config: Any, scales: tuple[int, int]) -> None:
        super().__init__()
        require("VAE", config, SUPPORTED)
        self.scales = scales  # the side of a latent pixel in its input and in its output
        self.channels: int = config.block_out_channels[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.chain.dtype


class Decoder(VaePart):
    def __init__(self, to: Lowering, vae: Any) -> None:
        super().__init__(vae.config, (1, downscaling(vae.config)))
        self.weight = to.exact(to.matrix(vae.post_quant_conv) / vae.config.scaling_factor)
        self.bias = to.exact(vae.post_quant_conv.bias)
        self.chain = Chain(to, vae.decoder, [vae.decoder.mid_block, *vae.decoder.up_blocks])

    def forward(self, latents: Tensor, ops: Operations = REFERENCE) -> tuple[Tensor]:
        """[N, h, w, 4] to [N, H, W, 3], both fp32."""
        return (self.chain(ops, F.linear(latents, self.weight, self.bias)),)


class Encoder(VaePart):
    def __init__(self, to: Lowering, vae: Any) -> None:
        super().__init__(vae.config, (downscaling(vae.config), 1))
        self.chain = Chain(to, vae.encoder, [*vae.encoder.down_blocks, vae.encoder.mid_block])
        self.weight, self.bias = to.exact(to.matrix(vae.quant_conv)), to.exact(vae.quant_conv.bias)
        self.scale = vae.config.scaling_factor

    def forward(self, pictures: Tensor, ops: Operations = REFERENCE) -> tuple[Tensor, Tensor]:
        """[N, H, W, 3] to the posterior's mean and deviation, each [N, h, w, 4]. All are fp32."""
        mean, log_variance = F.linear(self.chain(ops, pictures), self.weight, self.bias).chunk(2, -1)
        return self.scale * mean, self.scale * torch.exp(0.5 * log_variance.clamp(-30, 20))
