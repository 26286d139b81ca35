"""What the `onnx` and `trt` engines share: export, the cache, the first-use comparison, and the buckets."""

import logging
import time
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache as once
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hoifast_engines import cache
from hoifast_engines.backends.export import export
from hoifast_engines.backends.pytorch import Backend, TorchBackend
from hoifast_engines.backends.runners import Network, Outputs, Plan, Rows, Runner, StaticRunner
from hoifast_engines.graph_spec import GraphSpec, Profile, cache_key
from hoifast_engines.networks.lowering import on_device
from hoifast_engines.verification import GraphCheck
from hoifast_kernels.operations import Operations

log = logging.getLogger(__name__)

LARGE_BATCH = 6  # rows. Fewer lose little by running two at a time

Program = Callable[[list[Tensor]], Plan]  # a loaded graph: it makes a plan for the buffers of any profile


class CompiledBackend(Backend):
    compiles = True
    library: str  # with its version
    build_time: str  # of a full-size U-Net, in words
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

    @property
    def builds(self) -> bool:
        return self.stand_in is None and super().builds

    def release_scratch(self) -> None:
        """Gives back the working memory that its plans share. They take what they need again."""

    def runner(self, network: nn.Module, spec: GraphSpec) -> "Graphs":
        spec = replace(spec, buckets=tuple(n for n in spec.buckets if n <= self.largest_bucket))

        def write(examples: Sequence[Tensor], place: Path) -> Path:
            export(network, spec, examples, place)
            return place

        def spare() -> Runner:
            return (self.stand_in or TorchBackend()).runner(on_device(network, self.device), spec)

        return Graphs(self, spec, write, lambda: on_device(network, self.device), once(spare))


class LoadedGraph(NamedTuple):
    runner: Runner
    size: int  # in bytes; 0 if it is no graph, and stands in for a missing one
    complete: bool  # it has all the buckets


class Graphs:
    """One network's runner. It has a graph for each image size, which is built when first called for.

    That graph has the two smallest buckets. The first large batch replaces it with one that has them all.
    """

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
        self.loaded: OrderedDict[Profile, LoadedGraph] = OrderedDict()

    def __call__(self, *inputs: Rows) -> Outputs:
        examples = [rows[0] for rows in inputs]
        key, large = self.spec.shapes(examples, 1, 1), len(inputs[0]) >= LARGE_BATCH
        loaded = self.loaded.get(key)
        if loaded is None or (self.backend.builds and not (loaded.complete if large else loaded.size)):
            del loaded  # so that `_open` can free it
            self.loaded[key] = self._open(key, examples, large=large)
        self.loaded.move_to_end(key)
        return self.loaded[key].runner(*inputs)

    def is_ready(self, *inputs: Rows) -> bool:
        """Whether a graph for such inputs is built and has passed its comparison."""
        examples = [rows[0] for rows in inputs]
        return any(self._is_verified(spec, examples) for spec in self._specs(examples))

    def _specs(self, examples: Sequence[Tensor]) -> tuple[GraphSpec, GraphSpec]:
        """The complete one, and the small one."""
        spec = self.spec.at_size_of(examples)
        return spec, replace(spec, buckets=spec.buckets[:2])

    def _is_verified(self, spec: GraphSpec, examples: Sequence[Tensor]) -> bool:
        entry = cache.find(self._cache_key(spec, examples))
        return entry is not None and entry.recall("verdict") is not None

    def _cache_key(self, spec: GraphSpec, examples: Sequence[Tensor]) -> cache.CacheKey:
        backend = self.backend
        return cache_key(
            backend.name,
            spec.weights,
            spec.dtype,
            backend.device,
            library=backend.library,
            network=spec.title(examples),
            profiles=spec.profiles(examples),
        )

    def _open(self, key: Profile, examples: Sequence[Tensor], *, large: bool) -> LoadedGraph:
        backend, (complete, small) = self.backend, self._specs(examples)
        spec = complete if (large and backend.builds) or self._is_verified(complete, examples) else small
        title, profiles = spec.title(examples), spec.profiles(examples)
        if not (backend.builds or self._is_verified(spec, examples)):
            log.info("The %s has no %s engine for these inputs, so it runs without.", title, backend.name)
            return LoadedGraph(self.spare(), 0, complete=False)

        def build(folder: Path) -> None:
            message = "Building the %s engine of the %s, once. A full-size U-Net may take %s."
            log.info(message, backend.name, title, backend.build_time)
            began = time.monotonic()
            backend.build(lambda place: self.write(examples, place), profiles, folder)
            log.info("Built it in %.0f s.", time.monotonic() - began)

        entry = cache.obtain(self._cache_key(spec, examples), spec.weights.label, build)
        self._make_room(key, entry.size)
        # The reference runs first, so that its weights have left the device when the graph's arrive.
        comparison = None if entry.recall("verdict") else GraphCheck(self.reference(), spec, examples)
        runner = StaticRunner(backend.load(entry.folder, profiles), spec.buckets, len(profiles))
        if comparison is not None:
            entry.remember("verdict", comparison.check(runner, backend.name))
            runner.plans.clear()  # the comparison ran the largest batches, which may never come again
            backend.release_scratch()
        return LoadedGraph(runner, entry.size, spec == complete)

    def _make_room(self, key: Profile, size: int) -> None:
        """Unloads the graph that is being replaced, and then the least recently used."""
        device, limit = self.backend.device, self.backend.resident_bytes
        while key in self.loaded or (
            self.loaded and size + sum(each.size for each in self.loaded.values()) > limit
        ):
            torch.get_device_module(device).synchronize(device)  # it may still be running
            del self.loaded[key if key in self.loaded else next(iter(self.loaded))]
