"""Continuous batching: one thread runs every caller's jobs, and decides between steps who joins them."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from hoifast.errors import DeadlineExceeded, HoifastError, InputError, NotFinite, Option, PipelineClosed
from hoifast.methods.job import Job
from hoifast.perception.perceiver import Perceiver
from hoifast.runtime.executor import JobHandle, OnProgress, Progress, step_batch
from hoifast_engines.device import DeviceStream
from hoifast_engines.engine import Engine
from hoifast_engines.host import release_thread_team
from hoifast_engines.memory import is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")
OnError = Callable[[NotFinite], object]
TURN_STEPS = 64  # a usual draft ends in one turn
FULL = 1 + 1e-9  # a batch, as the sum of its jobs' shares


@dataclass(frozen=True)
class Activity:
    running: int  # images in the batch
    waiting: int


class RequestGroup(Generic[T]):
    """One call's jobs, and the engine of each. Each takes 1/`size` of its engine's batch."""

    def __init__(
        self,
        engines: Iterable[DeviceStream],
        handles: Iterable[JobHandle[T]],
        size: int,
        timeout: float | None,
    ) -> None:
        if timeout is not None and not timeout >= 0:
            raise InputError(Option("timeout"), f" should be a number of seconds, not {timeout!r}")
        self.waiting, self.handles, self.size = deque(engines), iter(handles), size
        self.timeout, self.deadline = timeout, math.inf if timeout is None else time.monotonic() + timeout
        self.running: dict[JobHandle[T], DeviceStream] = {}
        self.next = next(self.handles, None)
        self.held = False  # until its caller has taken the results that are ready

    @property
    def paused(self) -> bool:
        """While one job waits for another thread, all do, so that their batches do not depend on its pace."""
        return any(handle.pending for handle in self.running)

    def admit(self, closing: threading.Event) -> None:
        assert self.next is not None
        deadline = self.deadline
        self.next.overdue = lambda: closing.is_set() or time.monotonic() >= deadline
        self.running[self.next] = self.waiting.popleft()
        self.next = next(self.handles, None)

    def unfinished(self) -> list[JobHandle[T]]:
        """Those under way and the first that waits. A failure of that one ends the call."""
        return [handle for handle in (*self.running, self.next) if handle and not handle.future.done()]

    def tidy(self) -> bool:
        """Drops the jobs that have ended. Returns whether any is left."""
        self.running = {handle: engine for handle, engine in self.running.items() if handle.needs_batch}
        if self.next is not None and self.next.future.done():
            self.next = None
        return bool(self.running or self.next)


class Turns:
    """LoRA sets share their weights, so one runs at a time: until the jobs that it began with are done.

    Newcomers join its batch meanwhile, but do not lengthen its turn, which has `TURN_STEPS` at most.
    """

    def __init__(self) -> None:
        self._line: list[DeviceStream] = []  # the first has the turn
        self._jobs: set[JobHandle[Any]] = set()
        self._steps = 0

    def waiting(self, running: dict[JobHandle[Any], DeviceStream]) -> list[DeviceStream]:
        """The engines that sit out the next step."""
        sharing = [each for each in running.values() if isinstance(each, Engine) and each.networks.switch]
        is_over = self._steps >= TURN_STEPS or self._jobs.isdisjoint(running)
        line = list(dict.fromkeys([*self._line, *sharing]))
        if is_over and self._line:
            line.append(line.pop(0))
        self._line = [engine for engine in line if engine in sharing]
        if is_over:
            self._jobs, self._steps = {job for job, engine in running.items() if engine in self._line[:1]}, 0
        self._steps += 1
        return self._line[1:]


class Scheduler:
    """Its thread starts with the first job. It stays, since cuDNN keeps its plans by thread."""

    def __init__(self, perceiver: Perceiver, closing: threading.Event) -> None:
        self._perceiver, self._closing = perceiver, closing
        self._groups: list[RequestGroup[Any]] = []
        self._turns = Turns()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._fault: str | None = None

    @property
    def fault(self) -> str | None:
        """Why no job can run any more, or None."""
        return str(PipelineClosed()) if self._closing.is_set() else self._fault

    def submit(
        self,
        engine: DeviceStream,
        job: Job[T],
        size: int,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        index: int = 0,
    ) -> Future[T]:
        handle = JobHandle(job, progress, index)
        self._add(RequestGroup([engine], [handle], size, timeout))
        return handle.future

    def stream(
        self,
        engines: Sequence[DeviceStream],
        jobs: Iterable[Job[T]],
        size: int,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        on_error: OnError | None = None,
    ) -> Iterator[T]:
        """Yields what the jobs return, in their order. The callbacks run in the caller's thread."""
        if threading.current_thread() is self._thread:
            raise HoifastError("a score, detector or progress function cannot wait for its own pipeline")
        events: SimpleQueue[Progress | None] = SimpleQueue()
        futures: dict[int, Future[T]] = {}

        def hold_if_ahead() -> None:
            # The whole group stops, not only its newcomers, so batches do not depend on the caller's pace.
            with self._changed:
                done = [future.done() for future in futures.values()]
                group.held = any(done[:1]) and sum(done) > size
                self._changed.notify_all()

        def handle(index: int, job: Job[T]) -> JobHandle[T]:
            made = JobHandle(job, progress and events.put, index)
            futures[index] = made.future
            made.future.add_done_callback(lambda _: hold_if_ahead())
            made.future.add_done_callback(lambda _: events.put(None))
            return made

        group = RequestGroup(engines, (handle(*each) for each in enumerate(jobs)), size, timeout)
        self._add(group)
        try:
            for index in range(len(engines)):
                # A job's reports are all queued before its future is done.
                while not (index in futures and futures[index].done() and events.empty()):
                    if (event := events.get()) is not None and progress is not None:
                        progress(event)
                with self._changed:
                    outcome = futures.pop(index)
                hold_if_ahead()
                if on_error is not None and isinstance(error := outcome.exception(), NotFinite):
                    on_error(error)
                else:
                    yield outcome.result()
        finally:
            with self._changed:
                for abandoned in group.unfinished():
                    abandoned.future.cancel()
                futures.clear()
                group.handles, group.held = iter(()), False  # they refer back to this frame
                self._changed.notify_all()

    def activity(self) -> Activity:
        with self._changed:
            running = sum(not handle.future.done() for group in self._groups for handle in group.running)
            waiting = sum(
                len(group.waiting) for group in self._groups if group.next and not group.next.future.done()
            )
        return Activity(running, waiting)

    def close(self) -> None:
        """Fails the jobs that are left, after the step that is under way."""
        with self._changed:
            self._closing.set()
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _add(self, group: RequestGroup[Any]) -> None:
        on_cpu = group.waiting and group.waiting[0].device.type == "cpu"
        if on_cpu and threading.current_thread() is not self._thread:
            release_thread_team()
        with self._changed:
            if self._closing.is_set():
                raise PipelineClosed
            if self._fault:
                raise HoifastError(self._fault)
            self._groups.append(group)
            if self._thread is None or not self._thread.is_alive():  # a fork leaves it behind
                self._thread = threading.Thread(target=self._serve, name="hoifast", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _serve(self) -> None:
        try:
            while self._step():
                pass
        except BaseException as error:
            log.exception("The pipeline has failed, and takes no more requests.")
            with self._changed:
                self._fault = f"the pipeline has failed with {error!r}: restart the process"
                groups, self._groups = self._groups, []
            for handle in [handle for group in groups for handle in group.unfinished()]:
                handle.fail(HoifastError(self._fault))

    def _step(self) -> bool:
        """One step of the batch. No job outlives this frame, so an idle thread holds no model."""
        with self._changed:
            self._groups = [group for group in self._groups if group.tidy()]
            ending, now = self._closing.is_set(), time.monotonic()
            late = [group for group in self._groups if ending or now >= group.deadline]
            ended = [(handle, group.timeout) for group in late for handle in group.unfinished()]
            batches = {} if late else self._admit()
            if not (ending or late or batches):
                release_thread_team()  # or it would slow the caller's own networks
                first = min((group.deadline for group in self._groups), default=math.inf)
                self._changed.wait(min(first - now, threading.TIMEOUT_MAX))
        # Futures run their callbacks, so they are settled outside the lock.
        for handle, timeout in ended:
            handle.fail(
                PipelineClosed() if ending else DeadlineExceeded(f"the request was not done in {timeout:g} s")
            )
        for engine, handles in batches.items():
            try:
                if isinstance(engine, Engine):
                    engine.activate()
                step_batch(engine, self._perceiver, handles)
            except BaseException as error:  # such as a fault of the device: no caller may be left waiting
                for handle in handles:
                    handle.fail(
                        error if is_out_of_memory(error) else HoifastError(f"the batch failed: {error!r}")
                    )
                # A sticky CUDA error fails even an empty step, which ends this thread.
                step_batch(engine, self._perceiver, [])
            for answer in filter(None, (handle.pending for handle in handles)):
                answer.add_done_callback(self._wake)
        if ending:
            self._groups = []
        return not ending

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _admit(self) -> dict[DeviceStream, list[JobHandle[Any]]]:
        """Fills each engine's batch, from the call with the fewest jobs in it that has waited longest."""
        active = [group for group in self._groups if not group.held]
        loads: dict[DeviceStream, float] = defaultdict(float)
        for group in active:
            for engine in group.running.values():
                loads[engine] += 1 / group.size
        groups = [group for group in active if not group.paused]  # they keep their places

        def may_join(group: RequestGroup[Any]) -> bool:
            return bool(group.next) and len(group.running) < group.size and loads[group.waiting[0]] <= FULL

        while first := min(filter(may_join, groups), key=lambda each: len(each.running), default=None):
            loads[first.waiting[0]] += 1 / first.size
            if loads[first.waiting[0]] > FULL:
                continue  # and no later one goes first, or a large image might wait for ever
            first.admit(self._closing)
            for order in groups, self._groups:  # to the back, so that the calls take turns
                order.remove(first)
                order.append(first)
        waiting = self._turns.waiting({each: on for group in active for each, on in group.running.items()})
        batches: dict[DeviceStream, list[JobHandle[Any]]] = defaultdict(list)
        for handle, engine in (each for group in groups for each in group.running.items()):
            if engine not in waiting:
                batches[engine].append(handle)
        return batches
