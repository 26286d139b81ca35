"""How a case is timed."""

import time

import pytest
import torch

from tests.benchmarks.workload import ON_GPU


def clock():
    """Waits for the device, so that work which is only queued counts too."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


TIMED = pytest.mark.benchmark(timer=clock)


def measure(benchmark, job, case, run, *, repeats, calls=1, graphed=False):
    """Times `repeats` samples of `calls` calls in a row, and returns the last result. The caller warms up.

    `graphed` replays the calls from a CUDA graph, which leaves out the host's cost of launching them.
    """

    def sample():
        for _ in range(calls):
            result = run()
        return result

    assert benchmark.enabled, "nothing is timed under xdist: leave -n and --dist out"
    benchmark.group = job
    benchmark.extra_info.update(case=case, calls=calls)
    if not graphed:
        return benchmark.pedantic(sample, rounds=repeats)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sample()
    benchmark.pedantic(graph.replay, rounds=repeats, warmup_rounds=2)
    return result
