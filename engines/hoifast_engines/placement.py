"""Moves a network's weights without touching the network."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def on_device(network: M, device: torch.device) -> M:
    """`network` itself if it is there already, and otherwise a copy."""
    carries = [
        value for layer in network.modules() for value in vars(layer).values() if torch.is_tensor(value)
    ]
    tensors: list[Tensor] = [*network.buffers(), *network.parameters(), *carries]
    if all(tensor.device == device for tensor in tensors):
        return network
    return copy.deepcopy(network, {id(tensor): tensor.to(device) for tensor in tensors})
