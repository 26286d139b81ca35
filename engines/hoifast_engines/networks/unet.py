"""The denoising U-Net."""

from typing import Any

from torch import Tensor, nn

from hoifast_kernels.attention import split_heads
from hoifast_kernels.operations import REFERENCE, Operations

from .conditioning import Conditioning
from .convolutional import Convolution, Downsample, Head, Resnet, Upsample
from .lowering import Lowering, Projections, require
from .transformer import Tap, Transformer, fan_out

SUPPORTED: dict[str, list[Any]] = {
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "mid_block_type": ["UNetMidBlock2DCrossAttn"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "act_fn": ["silu", "swish"],
    "addition_embed_type": [None],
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
    "reverse_transformer_layers_per_block": [None],
    "time_cond_proj_dim": [None],
    "time_embedding_act_fn": [None],
    "time_embedding_type": ["positional"],
    "timestep_post_act": [None],
    "transformer_layers_per_block": [1],
}


class Stage(nn.Module):
    """A resnet, and the attention block that may follow it."""

    def __init__(
        self,
        to: Lowering,
        block: Any,
        index: int,
        carries: list[Tensor],
        time: Projections,
        text: Projections,
    ) -> None:
        super().__init__()
        self.resnet = Resnet(to, block.resnets[index], carries, time)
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
        tap: Tap | None = None,
    ) -> Tensor:
        x = self.resnet(ops, x, skip, times.unflatten(0, (x.shape[0], -1))[:, 0])
        return x if self.transformer is None else self.transformer(ops, x, contexts, tap)


class UNet(nn.Module):
    def __init__(self, to: Lowering, source: Any) -> None:
        super().__init__()
        require("U-Net", source.config, SUPPORTED)
        time, text = Projections(), Projections()
        self.entry = Convolution(to, source.conv_in)
        self.down, self.middle, self.up = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        carry = self.entry.carry
        skips = [carry]

        def add(layers: nn.ModuleList, layer: Stage | Downsample | Upsample) -> Tensor:
            layers.append(layer)
            return layer.carry

        for block in source.down_blocks:
            for index in range(len(block.resnets)):
                skips.append(carry := add(self.down, Stage(to, block, index, [carry], time, text)))
            for sampler in block.downsamplers or []:
                skips.append(carry := add(self.down, Downsample(to, sampler, carry)))
        for index in range(len(source.mid_block.resnets)):
            carry = add(self.middle, Stage(to, source.mid_block, index, [carry], time, text))
        for block in source.up_blocks:
            for index in range(len(block.resnets)):
                carry = add(self.up, Stage(to, block, index, [carry, skips.pop()], time, text))
            for sampler in block.upsamplers or []:
                carry = add(self.up, Upsample(to, sampler, carry))
        self.head = Head(to, source, carry)
        self.conditioning = Conditioning(to, source, time, text)

    def forward(
        self,
        latents: Tensor,  # [N, h, w, channels], fp32
        times: Tensor,  # [N, T], from `conditioning.time`
        contexts: Tensor,  # [N, K, tokens, D], from `conditioning.text`: K prompts for each latent
        ops: Operations = REFERENCE,
        middle_tap: Tap | None = None,
    ) -> tuple[Tensor]:  # [N, K, h, w, 4], fp32
        x = self.entry(ops, latents.to(contexts.dtype))
        contexts = contexts.flatten(0, 1)
        times = fan_out(times, contexts.shape[0])
        skips = [x]
        for layer in self.down:
            x = layer(ops, x, None, times, contexts) if isinstance(layer, Stage) else layer(ops, x)
            skips.append(x)
        for layer in self.middle:
            x = layer(ops, x, None, times, contexts, middle_tap)
        for layer in self.up:
            if isinstance(layer, Stage):
                x = layer(ops, x, fan_out(skips.pop(), x.shape[0]), times, contexts)
            else:
                x = layer(ops, x, skips[-1].shape[1:3])
        return (self.head(ops, x).unflatten(0, (latents.shape[0], -1)),)


class SalientUNet(nn.Module):
    """The U-Net, with the output that self-attention guidance (SAG) needs as well."""

    def __init__(self, unet: UNet) -> None:
        super().__init__()
        self.unet = unet

    def forward(
        self, latents: Tensor, times: Tensor, contexts: Tensor, ops: Operations = REFERENCE
    ) -> tuple[Tensor, Tensor]:
        """Adds the attention that each cell of the middle block receives, [N, K, h', w']. Its mean is 1."""
        received = []

        def tap(query: Tensor, key: Tensor, heads: int) -> None:
            q, k = (split_heads(x.flatten(1, 2).float(), heads) for x in (query, key))
            attention = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
            cells = attention.mean(1).sum(1).unflatten(1, key.shape[1:3])
            received.append(fan_out(cells, contexts.shape[0] * contexts.shape[1]))

        (outputs,) = self.unet(latents, times, contexts, ops, tap)
        return outputs, received[0].unflatten(0, contexts.shape[:2])
