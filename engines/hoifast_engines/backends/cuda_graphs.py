"""Records a plan's launches once, so that a step costs the host one call."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from hoifast_engines.backends.runners import Outputs, Plan

_capturing = threading.Lock()  # torch allows a process one capture at a time, however many GPUs it has


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture fails if the garbage collector destroys an old graph, kernel or TensorRT engine meanwhile."""
    with _capturing, ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        yield


class GraphRecorder:
    """Its graphs share one memory pool, which is safe because a runner copies outputs before the next run."""

    def __init__(self) -> None:
        self.pool: tuple[int, int] | None = None
        self.stream: torch.cuda.Stream | None = None

    def __call__(self, plan: Plan) -> Plan:
        plan()  # compiles and autotunes, which may not happen during capture
        # Nothing runs on this stream outside a capture, so its cuBLAS workspace lies in the graphs' pool.
        # Elsewhere it would be freed, under the other graphs, when torch destroys one of them. The priority
        # only keeps it apart from the streams that torch deals out to engines.
        self.stream = self.stream or torch.cuda.Stream(priority=-1)
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")  # type: ignore[arg-type]
        with _undisturbed(), capture:
            outputs = plan()
        self.pool = graph.pool()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
