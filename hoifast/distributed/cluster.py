"""The Ray side of `workers.parallel_map`: one actor a worker, which Ray restarts if it dies."""

import logging
import math
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from hoifast.distributed import PENDING_CHUNKS, RUNNING_CHUNKS
from hoifast.errors import HoifastError, InputError, Option
from hoifast_engines.errors import one_line

log = logging.getLogger(__name__)

TESTED_RAY = "2.61"  # pyproject.toml pins it, because `local_ray` depends on its internals
RETRIES = 3  # of a chunk whose worker died
TAKE_OVER_AFTER = 120.0  # seconds with no result, after which idle workers take over the others' chunks
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """A new Ray that listens on loopback and talks to nothing else. `options` are `ray.init`'s.

    Left alone, Ray finds its address by the route to a public DNS server and listens on every interface.
    Its API server asks the cloud providers' metadata addresses where it runs, even with usage statistics and
    the dashboard off, and no option keeps it from starting. Finding a TPU makes Ray ask them too.
    """
    if not ray.__version__.startswith(f"{TESTED_RAY}."):
        raise HoifastError(
            f"hoifast cannot keep Ray {ray.__version__} to this machine: run pip install "
            f'"ray=={TESTED_RAY}.*", or start a cluster yourself and give its address as ',
            Option("ray"),
            field="ray",
        )
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # on Linux as well
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read from the first on import
        mock.patch("ray._private.node.Node.start_api_server"),
        ExitStack() as stack,
    ):
        stack.callback(ray.shutdown)
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET | options)
        yield


@contextmanager
def _connected(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        if ray.is_initialized():  # the caller's own connection, which stays open
            yield
            return
        # Ray prints its notices on stdout, whatever its options, and that is where results go.
        stack.enter_context(mock.patch("ray._private.worker.print_to_stdstream", _log_notice, create=True))
        if address == "local":
            stack.enter_context(local_ray(object_store_memory=2**29))  # by default it claims 30% of memory
        else:
            _join(address)
            stack.callback(ray.shutdown)
        yield


def _join(address: str) -> None:
    try:
        head = urlsplit(address if "://" in address else f"//{address}")
        if head.port:  # Ray itself would go on trying for minutes
            socket.create_connection((head.hostname, head.port), timeout=10).close()
        ray.init(address, **_QUIET)
    except (OSError, ValueError) as error:
        cause = f"there is no Ray cluster at {address} ({_first_line(error)})"
        raise InputError(
            f"{cause}: give its head's HOST:PORT, or ", Option("ray", "local"), field="ray"
        ) from None
    except RuntimeError as error:
        raise HoifastError(
            f"cannot join the Ray cluster at {address} ({one_line(error)}): match its Ray and Python versions"
        ) from None


def _log_notice(notice: dict[str, Any], *_: Any, **__: Any) -> None:
    for line in notice["lines"]:
        log.warning("Ray: %s.", _first_line(line))


class WorkerActor:
    """The model loads in the first call. Failing in `__init__` would lose the error and restart the actor."""

    def __init__(self, make_worker: Callable[[], Callable[[Any], Any]]) -> None:
        self.make_worker, self.lock = make_worker, threading.Lock()
        self.worker: Callable[[Any], Any] | None = None

    def run(self, chunk: Any) -> Any:
        with self.lock:
            if self.worker is None:
                self.worker = self.make_worker()
        return self.worker(chunk)


def shares(nodes: list[dict[str, float]], workers: int | None) -> tuple[int, dict[str, float]]:
    """How many workers to start on machines with these resources, and what each one reserves.

    By default there is one a GPU, or one a machine where there are no GPUs. Ray gives each as many threads
    as it has CPUs.
    """
    nodes = [node for node in nodes if node.get("GPU")] or [node for node in nodes if node.get("CPU")]
    if not nodes:
        raise InputError("the Ray cluster has no CPU or GPU to work on: add a worker machine to it")
    places = [int(node.get("GPU") or 1) for node in nodes]
    count = workers or sum(places)
    sharing = math.ceil(count / sum(places))
    cpus = min(node.get("CPU", 0) / (each * sharing) for node, each in zip(nodes, places, strict=True))
    gpus = 1 / sharing if nodes[0].get("GPU") else 0
    return count, {"num_cpus": _reservable(cpus), "num_gpus": _reservable(gpus)}


def _reservable(amount: float) -> float:
    return math.floor(amount) or math.floor(amount * 100) / 100


@dataclass
class _Slot:
    chunk: Any
    result: Any = None  # a reference to it, once it is there


_Calls = dict[Any, tuple[Any, _Slot]]  # those under way, by their result's reference: the actor and the slot


def on_cluster(
    make_worker: Callable[[], Callable[[Any], Any]], chunks: Iterable[Any], address: str, workers: int | None
) -> Generator[Any, None, None]:
    chunks = iter(chunks)
    if not (first := list(islice(chunks, 1))):
        return
    with _connected(address):
        count, share = shares([node["Resources"] for node in ray.nodes() if node["Alive"]], workers)
        where = "GPUs" if share["num_gpus"] else "CPUs, since Ray reports no GPU"  # workers' logs are hidden
        log.info("Starting %d Ray worker%s on %s.", count, "s" * (count > 1), where)
        options = share | {"max_restarts": -1, "max_task_retries": RETRIES, "max_concurrency": RUNNING_CHUNKS}
        actor_class = ray.remote(WorkerActor).options(**options)
        actors: list[Any] = [actor_class.remote(make_worker) for _ in range(count)]
        calls: _Calls = {}
        try:
            yield from _in_order(actors, chain(first, chunks), calls)
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            if isinstance(error, RayActorError) and error.actor_init_failed:
                cause = str(error).strip().splitlines()[-1]  # the end of its traceback
                raise HoifastError(
                    f"a Ray worker cannot start ({cause}): install this release of hoifast on every machine"
                ) from error
            cause = f"a Ray worker died {RETRIES + 1} times on the same work ({_first_line(error)})"
            remedy = "use fewer ", Option("workers"), " or a smaller ", Option("batch_size")
            raise HoifastError(f"{cause}: if memory ran out, ", *remedy, "; then run it again") from error
        finally:
            for call in calls:  # or Ray would report each as a failure, to be retried
                ray.cancel(call)
            for actor in actors:
                ray.kill(actor)


def _in_order(actors: list[Any], chunks: Iterator[Any], calls: _Calls) -> Iterator[Any]:
    slots: deque[_Slot] = deque()
    load = dict.fromkeys(actors, 0)

    def start(slot: _Slot) -> None:
        actor = min(load, key=load.__getitem__)
        calls[actor.run.remote(slot.chunk)] = actor, slot
        load[actor] += 1

    while True:
        room = min(PENDING_CHUNKS * len(actors) - len(slots), RUNNING_CHUNKS * len(actors) - len(calls))
        for chunk in islice(chunks, max(room, 0)):
            slots.append(_Slot(chunk))
            start(slots[-1])
        if slots and slots[0].result is not None:
            yield ray.get(slots.popleft().result)
            continue
        if not slots and room > 0:
            return
        done, _ = ray.wait(list(calls), timeout=TAKE_OVER_AFTER)
        for result in done:
            actor, slot = calls.pop(result)
            load[actor] -= 1
            slot.result = slot.result or result
        if not done:  # Ray waits for ever to restart a worker whose machine has gone
            idle = sum(not each for each in load.values())
            for slot in islice((slot for slot in slots if slot.result is None), idle * RUNNING_CHUNKS):
                start(slot)


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0].rstrip(".")
