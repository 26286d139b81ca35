"""Other libraries' convolutional networks, through OpenVINO's own converter."""

import gc
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from hoifast_engines.backends.openvino.library import compile_for_cpu, ov
from hoifast_engines.host import trim_heap


class _Flattened(nn.Module):
    def __init__(self, network: nn.Module, example: Any) -> None:
        super().__init__()
        self.network, self.structure = network, tree_flatten(example)[1]

    def forward(self, *maps: Tensor) -> tuple[Tensor, ...]:
        return tuple(tree_leaves(self.network(self.structure.unflatten(maps))))


class Converted:
    """`network` in fp32, for maps of any size. They may come and go in lists and dicts, as in `example`."""

    def __init__(self, network: nn.Module, example: Any) -> None:
        self.structure = tree_flatten(network(example))[1]
        with warnings.catch_warnings(action="ignore"):
            model = ov.convert_model(_Flattened(network, example), example_input=tuple(tree_leaves(example)))
        self.compiled = compile_for_cpu(model)

    def __call__(self, maps: Any) -> Any:
        inputs = [each.contiguous().numpy() for each in tree_leaves(maps)]
        outputs = self.compiled.create_infer_request().infer(inputs, share_inputs=True).to_tuple()
        self.compiled.release_memory()
        trim_heap()
        return self.structure.unflatten([torch.from_numpy(each) for each in outputs])


class Deferred(nn.Module):
    """What `make` returns, from the first call on, so that sampling starts sooner. Threads take turns."""

    def __init__(self, make: Callable[[], Callable[[Any], Any]]) -> None:
        super().__init__()
        self._make: Callable[[], Callable[[Any], Any]] | None = make
        self._lock = threading.Lock()

    def forward(self, maps: Any) -> Any:
        with self._lock:
            if self._make is not None:
                self._network, self._make = self._make(), None
                gc.collect()  # tracing leaves cycles that hold the original's weights
            return self._network(maps)
