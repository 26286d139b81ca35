"""The parts of the U-Net that do not see the latent. They run once a schedule and once a prompt."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast_engines.networks.lowering import Lowering, Projections


class Conditioning(nn.Module):
    def __init__(self, to: Lowering, source: Any, time: Projections, text: Projections) -> None:
        super().__init__()
        half = source.time_proj.num_channels // 2
        self.frequencies = to.exact(torch.exp(-math.log(10000) * torch.arange(half) / half))
        first, second = source.time_embedding.linear_1, source.time_embedding.linear_2
        self.first_weight, self.first_bias = to.exact(first.weight), to.exact(first.bias)
        self.second_weight, self.second_bias = to.exact(second.weight), to.exact(second.bias)
        self.time_weight, self.time_bias = to.exact(torch.cat(time.weights)), to.exact(torch.cat(time.biases))
        self.text_weight, self.text_bias = (
            to.rounded(torch.cat(text.weights)),
            to.rounded(torch.cat(text.biases)),
        )

    def time(self, timesteps: Tensor) -> Tensor:
        """[steps] to fp32 [steps, T]: what every resnet adds before its second norm."""
        angles = timesteps.to(self.frequencies)[:, None] * self.frequencies
        h = F.silu(F.linear(torch.cat([angles.cos(), angles.sin()], -1), self.first_weight, self.first_bias))
        h = F.silu(F.linear(h, self.second_weight, self.second_bias))
        return F.linear(h, self.time_weight, self.time_bias)

    def text(self, embeddings: Tensor) -> Tensor:
        """The text encoder's [..., tokens, width] to [..., tokens, D]: every block's keys and values."""
        return F.linear(embeddings.to(self.text_weight), self.text_weight, self.text_bias)
