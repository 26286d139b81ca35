"""The back ends that run the inference form with PyTorch's or with fused operations."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.backends.runners import Network, Outputs, Plan, Runner, StaticRunner, eager
from hoifast_engines.errors import EngineError, Option
from hoifast_engines.graph_spec import GraphSpec
from hoifast_engines.networks.vae import Decoder, Encoder
from hoifast_engines.tuning import Tuner
from hoifast_kernels import operations
from hoifast_kernels.language import HAS_TRITON
from hoifast_kernels.operations import Operations


class Backend(ABC):
    name: str
    ops: Operations  # for the guidance between network calls
    compiles = False  # if so, its graphs hold the weights, and PyTorch's copy stays on the host
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    has_fallback = False  # once it is `warmed`, it runs what it has not built on `torch`
    warmed = False
    tuner: Tuner | None = None  # if its kernels have candidates
    _preparing = 0

    @cached_property
    def closing(self) -> threading.Event:
        """Once it is set, a build that is under way gives up."""
        return threading.Event()

    @abstractmethod
    def runner(self, network: nn.Module, spec: GraphSpec) -> Runner: ...

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For work ahead of time, which no request waits for: graphs are built, and kernels are tuned."""
        self._preparing += 1
        try:
            with self.tuner.tuning() if self.tuner else nullcontext():
                yield
        finally:
            self._preparing -= 1

    @property
    def builds(self) -> bool:
        """After a warm-up no request builds a graph, because all others would wait for it."""
        return self._preparing > 0 or not self.warmed

    def expect_changes(self, buffers: Sequence[Tensor]) -> None:  # noqa: B027
        """Before any graph is made: these will be written in place, so no graph may keep a copy of one."""

    def weights_changed(self) -> None:  # noqa: B027
        """After they have been written."""

    def adopt(self, path: Path, network: Network, shape: tuple[int, ...], rows: int | None) -> Network:
        """May replace `network`, which runs the ONNX file `path` on fp32 [rows or any, *shape]."""
        return network

    def convert(self, name: str, network: nn.Module, example: Any) -> nn.Module:
        """May replace `network`, a detector's part that takes fp32 maps like `example`, of any size."""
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


class TunedGraph:
    """A plan's CUDA graph. One that was captured with untuned kernels is captured again when tuning is on."""

    def __init__(self, plan: Plan, capture: GraphCapturer, tuner: Tuner) -> None:
        self.plan, self.capture, self.tuner = plan, capture, tuner
        self.replay: Plan | None = None
        self.untuned = False

    def __call__(self) -> Outputs:
        if self.replay is None or (self.untuned and self.tuner.enabled):
            before = self.tuner.untuned_calls
            self.replay = self.capture(self.plan)
            self.untuned = self.tuner.untuned_calls > before
        return self.replay()


class TritonBackend(Backend):
    name = "triton"
    tuner: Tuner
    BUCKETS = (1, 2, 4, 8, 16)
    GRAPHS = 16

    def __init__(self, device: torch.device) -> None:
        if obstacle := triton_obstacle(device):
            raise EngineError(f"the triton engine cannot run: {obstacle}. Use ", Option("engine", "torch"))
        self.tuner = Tuner(device)
        self.ops = self.tuner.operations()

    def runner(self, network: nn.Module, spec: GraphSpec) -> Runner:
        if isinstance(network, Decoder | Encoder):
            # Few and long kernels: a graph would only hold on to their large maps.
            return eager(partial(network, ops=self.ops))
        return self.graphed(network, GraphCapturer())

    def graphed(self, network: Network, capture: GraphCapturer) -> Runner:
        run, tuner = partial(network, ops=self.ops), self.tuner
        return StaticRunner(
            lambda buffers: TunedGraph(partial(run, *buffers), capture, tuner), self.BUCKETS, self.GRAPHS
        )
