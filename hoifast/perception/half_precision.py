"""Runs parts of a convolutional network in fp16, between neighbours that stay in fp32."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def _cast(maps: Any, dtype: torch.dtype, layout: torch.memory_format) -> Any:
    """Feature maps, alone or in lists, tuples and dicts."""
    if isinstance(maps, Tensor):
        return maps.to(dtype, memory_format=layout if maps.ndim == 4 else torch.preserve_format)
    if isinstance(maps, dict):
        return {name: _cast(each, dtype, layout) for name, each in maps.items()}
    return [_cast(each, dtype, layout) for each in maps]


class HalfPrecision(nn.Module):
    """Takes `network` over, in eval mode. Each batch norm must be declared right after its convolution.

    They are folded into it first: their statistics may not fit in fp16, and each would cost a launch.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        for parent in list(network.modules()):
            for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                    setattr(parent, second, nn.Identity())
        self.network = network.half().to(memory_format=torch.channels_last)

    def forward(self, maps: Any) -> Any:
        outputs = self.network(_cast(maps, torch.float16, torch.channels_last))
        return _cast(outputs, torch.float32, torch.contiguous_format)
