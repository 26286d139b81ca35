"""Captures a plan's launches once, so that a step costs the host one call."""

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


class GraphCapturer:
    """Its graphs share one memory pool, which is safe because a runner copies outputs before the next run.

    Nothing runs on its stream outside a capture, so that stream's cuBLAS workspace lies in the pool.
    Elsewhere it would be freed, under the other graphs, when torch destroys one of them. torch deals out the
    streams of each `priority` in rotation, so graphs that run side by side need different ones, and not 0.
    """

    def __init__(self, priority: int = -2) -> None:
        self.priority = priority
        self.last: tuple[torch.cuda.CUDAGraph, torch.cuda.Stream] | None = None  # a pool dies with its graphs

    def __call__(self, plan: Plan) -> Plan:
        plan()  # compiles and tunes, which may not happen during capture
        # A capture that fails may leave its pool and its stream unusable, so a retry starts with new ones.
        last, self.last = self.last, None
        pool, stream = (
            (last[0].pool(), last[1]) if last else (None, torch.cuda.Stream(priority=self.priority))
        )
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        # torch leaves the capture's stream current if it fails. The outer context restores the caller's.
        with _undisturbed(), torch.cuda.stream(torch.cuda.current_stream()), capture:
            outputs = plan()
        self.last = graph, stream

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
