"""How cases are timed, and how their results are compared."""

import time

import numpy as np
import pytest
import torch

from tests.benchmarks.workload import ON_GPU

# Of `difference`. Unrelated pictures are about 1.4 apart.
SAME_RESULT = {torch.float32: 0.02, torch.float16: 0.2, torch.bfloat16: 0.3}


def clock():
    """Waits for the device, so that work which is only queued counts too."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


TIMED = pytest.mark.benchmark(timer=clock)


def race(benchmark, job, runs, *, repeats, calls=1, graphed=False, given=tuple):
    """Times each of `runs`, by case, and returns their last results. The caller warms up.

    The cases take turns, forwards and then backwards, so that a machine whose speed drifts treats all alike.
    In each turn every case gets the same arguments, `given()`, and is called `calls` times in a row.
    `graphed` replays the calls from a CUDA graph, which leaves out the host's cost of launching them.
    """
    results, seconds, order = {}, {case: [] for case in runs}, list(runs)

    def sample(case, *arguments):
        for _ in range(calls):
            results[case] = runs[case](*arguments)

    graphs = {case: torch.cuda.CUDAGraph() for case in runs if graphed}
    for case, graph in graphs.items():
        with torch.cuda.graph(graph):
            sample(case)
        graph.replay()

    def turn():
        arguments = given()
        for case in order:
            began = clock()
            graphs[case].replay() if graphed else sample(case, *arguments)
            seconds[case].append(clock() - began)
        order.reverse()

    assert benchmark.enabled, "nothing is timed under xdist: leave -n and --dist out"
    benchmark.group = job
    benchmark.extra_info.update(seconds=seconds, calls=calls)
    benchmark.pedantic(turn, rounds=repeats)
    return results


def measure(benchmark, job, case, run, **options):
    """`race` for a case that has no rival."""
    return race(benchmark, job, {case: run}, **options)[case]


def difference(actual, expected):
    """The L2 distance between tensors or lists of pictures, over how far `expected` is from its own mean."""
    actual, expected = (
        each.double().cpu().numpy() if torch.is_tensor(each) else np.stack(each).astype(float)
        for each in (actual, expected)
    )
    assert actual.shape == expected.shape
    mean = expected.mean(tuple(range(max(1, expected.ndim - 1))))  # of each channel
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected - mean))


def assert_same_results(benchmark, results, dtype, approximate=()):
    """A time counts only for the right result. Each case's is compared with the last case's, a baseline's."""
    *others, last = results
    found = {case: difference(results[case], results[last]) for case in others}
    benchmark.extra_info.update(differences=found, compared_with=last)
    limits = {case: SAME_RESULT[torch.bfloat16 if case in approximate else dtype] for case in found}
    assert all(found[case] < limit for case, limit in limits.items()), found
