"""Lowering turns a diffusers module into its inference form. This reads, rounds and places the weights."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hoifast_engines.errors import UnsupportedArchitecture

M = TypeVar("M", bound=nn.Module)


class Lowering:
    """Weights are folded in fp32 on the target device, a layer at a time, and rounded once."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, consumes: bool = False) -> None:
        self.device, self.dtype, self.consumes = device, dtype, consumes

    def done_with(self, source: nn.Module) -> None:
        """If it `consumes` the source, that gives up its weights, so that the network is never held twice."""
        if self.consumes:
            source.to("meta")

    def read(self, parameter: Tensor) -> Tensor:
        return parameter.detach().to(self.device, torch.float32)

    def matrix(self, layer: Any) -> Tensor:
        """A linear layer's or a 1×1 convolution's weight, as [out, in]."""
        return self.read(layer.weight).flatten(1)

    def bias(self, layer: Any) -> Tensor:
        if layer.bias is None:
            return torch.zeros(len(layer.weight), device=self.device)
        return self.read(layer.bias)

    def rounded(self, tensor: Tensor) -> Tensor:
        """A buffer in the working precision."""
        return self.buffer(tensor, self.dtype)

    def exact(self, tensor: Tensor) -> Tensor:
        """A buffer that stays in fp32."""
        return self.buffer(tensor, torch.float32)

    def buffer(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Every buffer is made here, and every source weight is read here or by `read`."""
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        return nn.Buffer(tensor.detach().to(self.device, dtype, copy=True, memory_format=layout))


class Projections:
    """Gathers the layers that read one input (the timestep, the prompt) into a single matmul."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.weights: list[Tensor] = []
        self.biases: list[Tensor] = []

    def add(self, weight: Tensor, bias: Tensor) -> slice:
        """Returns the columns of the result that will hold this layer's output."""
        start = sum(map(len, self.weights))
        self.weights.append(weight.to(self.dtype))
        self.biases.append(bias.to(self.dtype))
        return slice(start, start + len(weight))

    def joined(self, to: Lowering) -> tuple[Tensor, Tensor]:
        """The weight and the bias, as buffers."""
        return to.buffer(torch.cat(self.weights), self.dtype), to.buffer(torch.cat(self.biases), self.dtype)


def require(network: str, config: Mapping[str, Any], supported: Mapping[str, Collection[Any]]) -> None:
    """Refuses, by name, a setting outside `supported`. A list is checked block by block."""
    for name, allowed in supported.items():
        setting = config[name]
        for value in setting if isinstance(setting, list | tuple) else [setting]:
            if value not in allowed:
                raise UnsupportedArchitecture(
                    f"this {network} has {name}={value!r}, which hoifast cannot run: "
                    "use a Stable Diffusion 1.x, 2.x or XL checkpoint"
                )


def on_device(network: M, device: torch.device) -> M:
    """`network` itself if it is there already, and otherwise a copy. Its carries move too."""
    carries = [
        value for layer in network.modules() for value in vars(layer).values() if torch.is_tensor(value)
    ]
    tensors: list[Tensor] = [*network.buffers(), *network.parameters(), *carries]
    if all(tensor.device == device for tensor in tensors):
        return network
    return copy.deepcopy(network, {id(tensor): tensor.to(device) for tensor in tensors})
