"""The `openvino` engine. A graph takes seconds to make and holds no large weight, so none is stored."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hoifast_engines import cache
from hoifast_engines.autoencoder import is_finite
from hoifast_engines.backends.openvino.converted import Converted, Deferred
from hoifast_engines.backends.openvino.graph import Graph, shared, storage_of
from hoifast_engines.backends.openvino.library import CORE, compile_for_cpu, ov
from hoifast_engines.backends.openvino.operations import Convolution, operations
from hoifast_engines.backends.pytorch import Backend
from hoifast_engines.backends.runners import Network, Outputs, Rows, Runner
from hoifast_engines.errors import EngineError, Message, Option, one_line
from hoifast_engines.graph_spec import GraphSpec, Profile, cache_key
from hoifast_engines.host import trim_heap
from hoifast_engines.verification import compare
from hoifast_kernels.operations import REFERENCE

log = logging.getLogger(__name__)

LATENT_PIXELS = 2 * 64 * 64  # at a time, or two rows: a CPU gains little from more
GRAPHS = 16  # of each network. A warmed pipeline keeps all that it has
SCRATCHES = 4  # graphs of each network that keep their working memory between calls


class OpenVinoBackend(Backend):
    name, ops, compiles, has_fallback = "openvino", REFERENCE, True, True
    library = f"OpenVINO {ov.__version__.partition('-')[0]}"

    def __init__(self, warn: Callable[[str], None] | None = None) -> None:
        """With `warn`, a graph that fails gives way to `torch`. Without, it is an error."""
        self.warn, self.changing = warn, set[int]()
        self._convolution = Convolution(self.changing)
        self.graph_ops = operations(self._convolution)
        native = "BF16" in CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.dtypes = (torch.float32, torch.bfloat16) if native else (torch.float32,)

    def runner(self, network: nn.Module, spec: GraphSpec) -> Runner:
        return Graphs(self, network, spec)

    def expect_changes(self, tensors: Iterable[Tensor]) -> None:
        self.changing.update(map(storage_of, tensors))

    def weights_changed(self) -> None:
        self._convolution.follow_changes()

    def convert(self, name: str, network: nn.Module, example: Any) -> nn.Module:
        return Deferred(partial(self._convert, name, network, example))

    def _convert(self, name: str, network: nn.Module, example: Any) -> Callable[[Any], Any]:
        with self.attempt(name), torch.inference_mode(False), torch.no_grad():
            converted = Converted(network, example)
            actual, expected = (tuple(tree_leaves(each(example))) for each in (converted, network))
            compare(self.name, {name: (actual, expected)}, torch.float32)
            return converted
        return network

    @contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """Explains a failure. With `warn`, the caller then goes on after the block, on `torch`."""
        try:
            yield
        except Exception as error:  # OpenVINO's errors share no narrower base
            failed = f"OpenVINO cannot run the {title} ({one_line(error)}). Use ", Option("engine", "torch")
            cause = error.message if isinstance(error, EngineError) else Message(*failed)
            if self.warn is None:
                raise EngineError(cause) from error
            self.warn(Message(f"the {title} runs on torch, because ", cause))


class Program:
    """A compiled graph, for inputs of one shape."""

    def __init__(self, network: Network, inputs: Sequence[Tensor], changing: Container[int] = ()) -> None:
        graph = Graph(network, inputs, changing)
        self.compiled = compile_for_cpu(graph.model)
        self.request = self.compiled.create_infer_request()
        self.outputs = graph.outputs
        self.weights = dict(enumerate(map(shared, graph.weights), len(inputs)))
        self.request.set_input_tensors(self.weights)

    def __call__(self, *inputs: Tensor) -> Outputs:
        outputs = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in self.outputs)
        self.request.set_input_tensors(dict(enumerate(map(shared, inputs))))
        self.request.set_output_tensors(dict(enumerate(map(shared, outputs))))
        self.request.infer(share_outputs=True)
        return outputs


class Graphs:
    """One network's runner. It makes a graph for each shape that it is called with."""

    def __init__(self, backend: OpenVinoBackend, network: nn.Module, spec: GraphSpec) -> None:
        self.backend, self.network, self.spec = backend, network, spec
        self.scratches = SCRATCHES if max(spec.buckets) > 1 else 0  # the VAE's is large, and seldom used
        self.programs: OrderedDict[Profile, Program] = OrderedDict()
        self.failed: set[Profile] = set()

    def __call__(self, *inputs: Rows) -> Outputs:
        buckets = self.spec.at_size_of([rows[0] for rows in inputs], LATENT_PIXELS).buckets
        parts, start = [], 0
        while left := len(inputs[0]) - start:
            end = start + max(size for size in buckets if size <= left)
            parts.append(self._run([torch.stack(list(rows[start:end])) for rows in inputs]))
            start = end
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))

    def _run(self, batch: list[Tensor]) -> Outputs:
        backend, shapes = self.backend, tuple(tuple(tensor.shape) for tensor in batch)
        if program := self.programs.get(shapes):
            outputs = program(*batch)
            self._keep(shapes, program)
            return outputs
        if backend.builds and shapes not in self.failed:
            counts = [shapes[0][0], *(shapes[index][1] for index in self.spec.prompted[:1])]
            title = f"{self.spec.title([rows[0] for rows in batch])}, batch {'x'.join(map(str, counts))}"
            with backend.attempt(title):
                return self._first_run(batch, shapes, title)
            self.failed.add(shapes)
        return self.network(*batch)

    def _keep(self, shapes: Profile, program: Program) -> None:
        """As the most recently used. Older ones give back their working memory, and the oldest goes."""
        self.programs[shapes] = program
        self.programs.move_to_end(shapes)
        if len(self.programs) > self.scratches:
            list(self.programs.values())[-1 - self.scratches].compiled.release_memory()
        if not self.scratches:
            trim_heap()
        if len(self.programs) > GRAPHS and not self.backend.warmed:
            self.programs.popitem(last=False)

    def _first_run(self, batch: list[Tensor], shapes: Profile, title: str) -> Outputs:
        """Makes the graph. Unless it has passed before, its result is compared with torch's."""
        backend, spec = self.backend, self.spec
        about: dict[str, Any] = {"library": backend.library, "network": title, "profiles": [shapes]}
        about["changing"] = sum(storage_of(each) in backend.changing for each in self.network.buffers())
        key = cache_key(backend.name, spec.weights, spec.dtype, batch[0].device, **about)
        expected = None
        if not ((entry := cache.find(key)) and entry.recall("verdict")):
            log.info("Comparing the openvino graph of the %s with torch, once.", title)
            expected = self.network(*batch)  # first, so that its memory is free again for the graph
            if not is_finite(expected):
                return expected  # the fault is in the inputs or the model, so a later batch has to tell

        trim_heap()
        program = Program(partial(self.network, ops=backend.graph_ops), batch, backend.changing)
        trim_heap()
        outputs = program(*batch)
        if expected is not None:
            errors = compare(backend.name, {f"{title},": (outputs, expected)}, spec.dtype)
            with suppress(EngineError):  # with a cache that cannot be written, it is compared at every start
                cache.obtain(key, spec.weights.label).remember("verdict", errors)
        self._keep(shapes, program)
        return outputs
