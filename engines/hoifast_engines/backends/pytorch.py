"""The back ends that run the inference form with PyTorch's or with fused operations."""

import threading
from abc import ABC, abstractmethod
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import nn

from hoifast_engines.backends.cuda_graphs import GraphRecorder
from hoifast_engines.backends.runners import Network, Runner, StaticRunner, eager
from hoifast_engines.errors import EngineError
from hoifast_engines.graph_spec import GraphSpec
from hoifast_engines.networks.vae import Decoder, Encoder
from hoifast_kernels import operations
from hoifast_kernels.language import HAS_TRITON
from hoifast_kernels.operations import Operations


class Backend(ABC):
    name: str
    ops: Operations  # for the guidance between network calls
    compiles = False  # if so, its graphs hold the weights, and PyTorch's copy stays on the host
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)

    @cached_property
    def closing(self) -> threading.Event:
        """Once it is set, a build that is under way gives up."""
        return threading.Event()

    @abstractmethod
    def runner(self, network: nn.Module, spec: GraphSpec) -> Runner: ...

    def adopt(self, path: Path, network: Network, shape: tuple[int, ...], rows: int | None) -> Network:
        """May replace `network`, which runs the ONNX file `path` on fp32 [rows or any, *shape]."""
        return network


class TorchBackend(Backend):
    name = "torch"
    ops = operations.REFERENCE

    def runner(self, network: nn.Module, spec: GraphSpec) -> Runner:
        return eager(network)


def triton_obstacle(device: torch.device) -> str | None:
    """Why the `triton` engine cannot run on `device`, or None if it can."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"it needs an NVIDIA GPU, and the device is {device.type}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs an Ampere or newer GPU, and this is a {torch.cuda.get_device_name(device)}"
    return None if HAS_TRITON else "Triton is not installed"


class TritonBackend(Backend):
    name = "triton"
    BUCKETS = (1, 2, 4, 8, 16)
    GRAPHS = 16

    def __init__(self, device: torch.device) -> None:
        if obstacle := triton_obstacle(device):
            raise EngineError(f"the triton engine cannot run: {obstacle}. Use --engine torch")
        self.ops = operations.fused(device)

    def runner(self, network: nn.Module, spec: GraphSpec) -> Runner:
        run = partial(network, ops=self.ops)
        if isinstance(network, Decoder | Encoder):
            return eager(run)  # few and long kernels: a graph would only hold on to their large maps
        record = GraphRecorder()
        return StaticRunner(lambda buffers: record(partial(run, *buffers)), self.BUCKETS, self.GRAPHS)
