"""What the `onnx` and `trt` engines share: export, the cache, the first-use comparison, and the buckets."""

import logging
import time
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache as once
from pathlib import Path

import torch
from torch import Tensor, nn

from hoifast_engines import cache
from hoifast_engines.backends.export import export
from hoifast_engines.backends.pytorch import Backend
from hoifast_engines.backends.runners import Network, Outputs, Plan, Rows, Runner, StaticRunner
from hoifast_engines.graph_spec import GraphSpec, Profile, cache_key
from hoifast_engines.placement import on_device
from hoifast_engines.verification import GraphCheck
from hoifast_kernels.operations import Operations

log = logging.getLogger(__name__)

Program = Callable[[list[Tensor]], Plan]  # a loaded graph: it makes a plan for the buffers of any profile


class CompiledBackend(Backend):
    compiles = True
    library: str  # with its version
    patience: str  # how long a build may take
    largest_bucket: int
    resident_bytes: int  # of one network's graphs for different image sizes, which each hold its weights

    def __init__(self, device: torch.device, ops: Operations) -> None:
        self.device, self.ops = device, ops
        self.stand_in: Backend | None = None  # if set, nothing is built, and it runs what is missing

    @abstractmethod
    def build(self, write: Callable[[Path], Path], profiles: list[Profile], folder: Path) -> None:
        """Fills `folder`. `write(place)` gives an ONNX file, and puts it at `place` unless one exists."""

    @abstractmethod
    def load(self, folder: Path, profiles: list[Profile]) -> Program: ...

    def release_scratch(self) -> None:
        """Gives back the working memory that its plans share. They take what they need again."""

    def runner(self, network: nn.Module, spec: GraphSpec) -> "Graphs":
        spec = replace(spec, buckets=tuple(n for n in spec.buckets if n <= self.largest_bucket))

        def write(examples: Sequence[Tensor], place: Path) -> Path:
            export(network, spec, examples, place)
            return place

        def spare() -> Runner:
            assert self.stand_in is not None
            return self.stand_in.runner(on_device(network, self.device), spec)

        return Graphs(self, spec, write, lambda: on_device(network, self.device), once(spare))


class Graphs:
    """One network's runner. It has a graph for each image size, which is built when first called for."""

    def __init__(
        self,
        backend: CompiledBackend,
        spec: GraphSpec,
        write: Callable[[Sequence[Tensor], Path], Path],
        reference: Callable[[], Network],
        spare: Callable[[], Runner],
    ) -> None:
        self.backend, self.spec, self.write = backend, spec, write
        self.reference, self.spare = reference, spare
        self.loaded: OrderedDict[Profile, tuple[Runner, int]] = OrderedDict()  # with its bytes

    def __call__(self, *inputs: Rows) -> Outputs:
        examples = [rows[0] for rows in inputs]
        key = self.spec.shapes(examples, 1, 1)
        if key not in self.loaded:
            self.loaded[key] = self._open(examples)
        self.loaded.move_to_end(key)
        return self.loaded[key][0](*inputs)

    def is_ready(self, *inputs: Rows) -> bool:
        """Whether the graph for such inputs is built and has passed its comparison."""
        entry = cache.find(self._facts([rows[0] for rows in inputs]))
        return entry is not None and entry.recall("verdict") is not None

    def _facts(self, examples: Sequence[Tensor]) -> cache.CacheKey:
        backend, spec = self.backend, self.spec.at_size_of(examples)
        return cache_key(
            backend.name,
            spec.weights,
            spec.dtype,
            backend.device,
            library=backend.library,
            network=spec.title(examples),
            profiles=spec.profiles(examples),
        )

    def _open(self, examples: Sequence[Tensor]) -> tuple[Runner, int]:
        backend, spec = self.backend, self.spec.at_size_of(examples)
        title, profiles = spec.title(examples), spec.profiles(examples)
        if backend.stand_in is not None and not self.is_ready(*([row] for row in examples)):
            log.info("The %s has no %s engine, and auto builds none: it runs without.", title, backend.name)
            return self.spare(), 0

        def build(folder: Path) -> None:
            log.info("Building the %s engine of the %s, once. %s", backend.name, title, backend.patience)
            began = time.monotonic()
            backend.build(lambda place: self.write(examples, place), profiles, folder)
            log.info("Built it in %.0f s.", time.monotonic() - began)

        entry = cache.obtain(self._facts(examples), spec.weights.label, build)
        self._make_room(entry.size)
        # The reference runs first, so that its weights have left the device when the graph's arrive.
        proof = None if entry.recall("verdict") else GraphCheck(self.reference(), spec, examples)
        runner = StaticRunner(backend.load(entry.folder, profiles), spec.buckets, len(profiles))
        if proof is not None:
            entry.remember("verdict", proof.check(runner, backend.name))
            runner.plans.clear()  # the comparison ran the largest batches, which may never come again
            backend.release_scratch()
        return runner, entry.size

    def _make_room(self, size: int) -> None:
        device = self.backend.device
        while (
            self.loaded and size + sum(held for _, held in self.loaded.values()) > self.backend.resident_bytes
        ):
            torch.get_device_module(device).synchronize(device)  # it may still be running
            self.loaded.popitem(last=False)
