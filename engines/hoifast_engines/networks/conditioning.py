"""The parts of the U-Net that do not see the latent. They run once a schedule and once a prompt.

Whatever the model, a step's timestep is one tensor (`times`) and a prompt is another (`contexts`), so every
engine and every method handles SD 1.x, 2.x and SDXL alike.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast_engines.networks.lowering import Lowering, Projections

SIZE_IDS = 6  # SDXL is told the original size, the crop's corner and the target size


def size_ids(size: tuple[int, int]) -> Tensor:
    """Those of an uncropped picture of (width, height)."""
    width, height = size
    return torch.tensor([height, width, 0, 0, height, width], dtype=torch.float32, device="cpu")


def pooled_width(config: Any) -> int | None:
    """Of the pooled prompt that a U-Net takes, if it takes one."""
    if config.addition_embed_type != "text_time":
        return None
    return config.projection_class_embeddings_input_dim - SIZE_IDS * config.addition_time_embed_dim


def guidance_features(guidance_scale: float, width: int) -> Tensor:
    """[width]: how a latent consistency model is told the guidance that it should imitate."""
    half = width // 2
    angles = 1000 * (guidance_scale - 1) * torch.exp(-math.log(10000) * torch.arange(half) / (half - 1))
    return torch.cat([angles.sin(), angles.cos()])


def with_extra_row(tokens: Tensor, row: Tensor) -> Tensor:
    """[..., tokens, D] and [..., up to D] to [..., tokens + 1, D]."""
    padded = F.pad(row.to(tokens), (0, tokens.shape[-1] - row.shape[-1]))
    return torch.cat([tokens, padded[..., None, :]], -2)


class Sinusoids(nn.Module):
    def __init__(self, to: Lowering, source: Any) -> None:
        super().__init__()
        half = source.num_channels // 2
        self.frequencies = to.exact(torch.exp(-math.log(10000) * torch.arange(half, device=to.device) / half))

    def forward(self, values: Tensor) -> Tensor:
        angles = values.to(self.frequencies)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)


class Embedder(nn.Module):
    """Two linear layers around a SiLU, in fp32."""

    def __init__(self, to: Lowering, source: Any) -> None:
        super().__init__()
        first, second = source.linear_1, source.linear_2
        self.first_weight, self.first_bias = to.exact(first.weight), to.exact(first.bias)
        self.second_weight, self.second_bias = to.exact(second.weight), to.exact(second.bias)

    def forward(self, x: Tensor) -> Tensor:
        h = F.silu(F.linear(x, self.first_weight, self.first_bias))
        return F.linear(h, self.second_weight, self.second_bias)


class Conditioning(nn.Module):
    """SD 1.x's and 2.x's: the timestep and the prompt are independent."""

    def __init__(self, to: Lowering, source: Any, time: Projections, text: Projections) -> None:
        super().__init__()
        self.sinusoids, self.embedder = Sinusoids(to, source.time_proj), Embedder(to, source.time_embedding)
        guidance = source.time_embedding.cond_proj
        self.guidance_weight = None if guidance is None else to.exact(guidance.weight)
        self.time_weight, self.time_bias = time.joined(to)
        self.text_weight, self.text_bias = text.joined(to)

    def time(self, timesteps: Tensor, guidance_scale: float = 1.0) -> Tensor:
        """[steps] to fp32 [steps, T]: what every resnet adds before its second norm."""
        return self._projected(self._embedded(timesteps, guidance_scale))

    def text(self, tokens: Tensor, pooled: Tensor | None = None, size: tuple[int, int] = (0, 0)) -> Tensor:
        """The text encoder's [..., tokens, width] to [..., tokens, D]: every block's keys and values."""
        return F.linear(tokens.to(self.text_weight), self.text_weight, self.text_bias)

    def _embedded(self, timesteps: Tensor, guidance_scale: float) -> Tensor:
        x = self.sinusoids(timesteps)
        if self.guidance_weight is not None:
            features = guidance_features(guidance_scale, self.guidance_weight.shape[1])
            x = x + F.linear(features.to(x), self.guidance_weight)
        return self.embedder(x)

    def _projected(self, embedding: Tensor) -> Tensor:
        return F.linear(F.silu(embedding), self.time_weight, self.time_bias)


class PooledConditioning(Conditioning):
    """SDXL's: the pooled prompt and the picture's size are added to the timestep's embedding.

    Their embedding travels in a last row of the context, and the U-Net calls `combine` at each step.
    """

    def __init__(self, to: Lowering, source: Any, time: Projections, text: Projections) -> None:
        super().__init__(to, source, time, text)
        self.size_sinusoids = Sinusoids(to, source.add_time_proj)
        self.pooled_embedder = Embedder(to, source.add_embedding)

    def time(self, timesteps: Tensor, guidance_scale: float = 1.0) -> Tensor:
        """[steps] to fp32 [steps, E], which is not yet projected."""
        return self._embedded(timesteps, guidance_scale)

    def text(self, tokens: Tensor, pooled: Tensor | None = None, size: tuple[int, int] = (0, 0)) -> Tensor:
        """With `pooled` [..., P] and the picture's (width, height), to [..., tokens + 1, D]."""
        assert pooled is not None
        sizes = self.size_sinusoids(size_ids(size)).flatten().expand(*pooled.shape[:-1], -1)
        added = self.pooled_embedder(torch.cat([pooled.to(sizes), sizes], -1))
        return with_extra_row(super().text(tokens), added)

    def combine(self, times: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """[N, E] and [N, K, tokens + 1, D] to each prompt's own [N·K, T], and the keys and values."""
        embedding = times[:, None] + contexts[:, :, -1, : times.shape[1]]
        return self._projected(embedding.flatten(0, 1)), contexts[:, :, :-1]
