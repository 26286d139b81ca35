"""Runs a long job in chunks, in this process or on a Ray cluster, and hands the results back in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from hoifast.distributed import PENDING_CHUNKS, RUNNING_CHUNKS
from hoifast.errors import InputError, Option, needs_extra
from hoifast_engines.host import release_thread_team

T = TypeVar("T")
R = TypeVar("R")


def check_workers(ray: str | None, workers: int | None, device: object = None) -> None:
    """Refuses what `parallel_map` cannot do, for a caller that has files to write before it starts."""
    if workers is not None and workers < 1:
        raise InputError(Option("workers"), f" should be at least 1, not {workers}")
    if ray is None:
        if workers not in (None, 1):
            raise InputError(f"{workers} workers need Ray: add ", Option("ray"), field="workers")
    elif str(device).startswith("cuda:"):
        remedy = "leave ", Option("device"), " out, and set CUDA_VISIBLE_DEVICES"
        raise InputError("Ray gives each worker its GPU: ", *remedy, field="device")
    else:
        needs_extra("ray", "ray")


def parallel_map(
    make_worker: Callable[[], Callable[[T], R]],
    chunks: Iterable[T],
    *,
    ray: str | None = None,
    workers: int | None = None,
) -> Generator[R, None, None]:
    """Yields `worker(chunk)` for each of `chunks`, which are read only a few ahead of the results.

    `make_worker` runs once a process, and threads share what it returns. If that has a `close`, it is called
    at the end, and should make the calls under way return. Close this generator to stop early.

    `ray` is a cluster's address or "local", and `workers` defaults to one a GPU. Arguments and results are
    then pickled, and a chunk may be run more than once.
    """
    check_workers(ray, workers)
    if ray is None:
        return _here(make_worker, chunks)
    from hoifast.distributed.cluster import on_cluster

    return on_cluster(make_worker, chunks, ray, workers)


def _here(make_worker: Callable[[], Callable[[T], R]], chunks: Iterable[T]) -> Generator[R, None, None]:
    chunks = iter(chunks)
    if not (first := list(islice(chunks, PENDING_CHUNKS))):
        return  # without loading a model
    worker, threads = make_worker(), ThreadPoolExecutor(RUNNING_CHUNKS, "hoifast-chunk")

    def work(chunk: T) -> R:
        try:
            return worker(chunk)
        finally:
            release_thread_team()  # idle, it would slow the chunks that are still running

    try:
        futures = deque(threads.submit(work, chunk) for chunk in first)
        del first
        while futures:
            yield futures.popleft().result()
            futures.extend(threads.submit(work, chunk) for chunk in islice(chunks, 1))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        if hasattr(worker, "close"):
            worker.close()
        threads.shutdown()
