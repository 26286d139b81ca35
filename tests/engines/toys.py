"""Networks that are quick to export, and back ends with a fault."""

from dataclasses import replace

import torch
from torch import nn

from hoifast_engines.backends.pytorch import TorchBackend
from hoifast_engines.digests import Weights
from hoifast_engines.engine import Networks
from hoifast_engines.graph_spec import GraphSpec
from tests.support.checkpoints import TINY

CPU = torch.device("cpu")
SMALL_UNET = TINY["unet"] | {
    "block_out_channels": [16, 32],
    "down_block_types": ["DownBlock2D", "DownBlock2D"],  # the middle block has the attention
    "up_block_types": ["UpBlock2D", "UpBlock2D"],
}
SMALL_VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [8, 16],
    "norm_num_groups": 4,
}


class Mixer(nn.Module):
    """Has a U-Net's axes: [N, tokens, C] and [N, K, C] to [N, K, tokens, C] and [N, C]."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        self.weight = nn.Buffer(torch.randn(width, width, generator=torch.Generator().manual_seed(seed)))

    def forward(self, x, prompts):
        return (x @ self.weight)[:, None] + prompts[:, :, None], x.sum(1)


def mixer_inputs(rows, prompts, tokens=3, width=8):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, count, width, generator=generator) for count in (tokens, prompts)]


def weights_in(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return Weights(path.name, [([path], 1)])


def mixer_usage(weights, **changes):
    return replace(GraphSpec("mixer", weights, torch.float32, buckets=(1, 2, 4), prompted=(1,)), **changes)


def networks_of(stock, weights=None, dtype=torch.float32):
    return Networks(stock.unet, stock.vae, CPU, dtype, weights)


class Skewed(TorchBackend):
    """Scales every network's first output, and counts its calls."""

    name = "triton"

    def __init__(self, factor=1.0):
        self.factor, self.calls = factor, 0

    def runner(self, network, spec):
        exact = super().runner(network, spec)

        def run(*inputs):
            self.calls += 1
            first, *rest = exact(*inputs)
            return self.factor * first, *rest

        return run
