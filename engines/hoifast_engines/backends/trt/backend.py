"""The `trt` engine."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch
from torch import Tensor

from hoifast_engines import cache
from hoifast_engines.backends.compiled import LARGE_BATCH, CompiledBackend, Graphs, Program
from hoifast_engines.backends.pytorch import triton_obstacle
from hoifast_engines.backends.runners import Network, Outputs, eager
from hoifast_engines.backends.trt import builder
from hoifast_engines.backends.trt.library import Library, for_device
from hoifast_engines.backends.trt.program import Scratch, TrtProgram
from hoifast_engines.digests import Weights
from hoifast_engines.graph_spec import GraphSpec, Profile, device_key
from hoifast_kernels import operations


class TrtBackend(CompiledBackend):
    name = "trt"
    largest_bucket = 8
    IMPORTED_BUCKETS = (1, 4, 16)

    def __init__(self, library: Library, device: torch.device, resident_bytes: int) -> None:
        super().__init__(
            device, operations.REFERENCE if triton_obstacle(device) else operations.fused(device)
        )
        self.trt, self.library, self.resident_bytes = library, library.title, resident_bytes
        self.build_time = "several minutes" if library.rtx else "half an hour"
        self.scratch = Scratch(device)

    @classmethod
    def on(cls, device: torch.device) -> Self:
        return cls(for_device(device), device, torch.cuda.get_device_properties(device).total_memory // 3)

    def build(self, write: Callable[[Path], Path], profiles: list[Profile], folder: Path) -> None:
        with TemporaryDirectory(dir=folder) as interim:
            graph = write(Path(interim) / "graph.onnx")
            torch.cuda.empty_cache()  # TensorRT cannot use what PyTorch's allocator holds in reserve
            builder.build(self.trt, graph, profiles, folder, self.device, self.closing, self._timings())

    def _timings(self) -> Path | None:
        """Where the timing cache is stored. TensorRT-RTX times nothing while it builds."""
        if self.trt.rtx:
            return None
        key = device_key(self.name, self.device, library=self.library, network="timing cache")
        return cache.obtain(key, "any model").folder / "timings.cache"

    def load(self, folder: Path, profiles: list[Profile]) -> Program:
        torch.cuda.empty_cache()
        return TrtProgram(self.trt, folder, profiles, self.scratch)

    def release_scratch(self) -> None:
        self.scratch.block = self.scratch.block.new_empty(0)

    def adopt(self, path: Path, network: Network, shape: tuple[int, ...], rows: int | None) -> Network:
        weights = Weights(path.name, [(_files_of(path), 1)])
        spec = GraphSpec("pose model", weights, torch.float32, (rows,) if rows else self.IMPORTED_BUCKETS)
        graphs = Graphs(self, spec, lambda examples, place: path, lambda: network, lambda: eager(network))

        def run(inputs: Tensor) -> Outputs:
            return graphs(inputs.to(self.device))

        run(torch.zeros(LARGE_BATCH, *shape))  # so that all of it is built, or refused, before any sampling
        return run


def _files_of(graph: Path) -> list[Path]:
    """An ONNX file may keep its weights in others."""
    import onnx

    tensors = onnx.load(graph, load_external_data=False).graph.initializer
    names = {field.value for tensor in tensors for field in tensor.external_data if field.key == "location"}
    return [graph, *(graph.parent / name for name in sorted(names))]
