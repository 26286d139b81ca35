"""Continuous batching: one thread runs every caller's jobs, and decides between steps who joins them."""

import ctypes
import math
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from hoifast.batching import OnProgress, Progress, Ticket, work
from hoifast.errors import DeadlineExceeded, HoifastError, InputError
from hoifast.perception.perceiver import Perceiver
from hoifast.sampling.tasks import Task
from hoifast_engines.engine import Engine

T = TypeVar("T")
Job = Generator[Task, Any, T]


@dataclass(frozen=True)
class Activity:
    running: int  # images in the batch
    waiting: int


class Line(Generic[T]):
    """One call's jobs. Each takes 1/`size` of the batch."""

    def __init__(
        self, engine: Engine, tickets: Iterable[Ticket[T]], count: int, size: int, timeout: float | None
    ) -> None:
        if timeout is not None and not timeout >= 0:
            raise InputError(f"timeout should be a number of seconds, not {timeout!r}")
        self.engine, self.tickets, self.waiting, self.size = engine, iter(tickets), count, size
        self.timeout, self.deadline = timeout, math.inf if timeout is None else time.monotonic() + timeout
        self.running: list[Ticket[T]] = []
        self.next = next(self.tickets, None)
        self.held = False  # until its caller has taken the results that are ready

    def admit(self) -> None:
        assert self.next is not None
        self.running.append(self.next)
        self.next, self.waiting = next(self.tickets, None), self.waiting - 1

    def unfinished(self) -> list[Ticket[T]]:
        """Those under way and the first that waits. A failure of that one ends the call."""
        return [ticket for ticket in (*self.running, self.next) if ticket and not ticket.future.done()]

    def tidy(self) -> bool:
        """Drops the jobs that have ended. Returns whether any is left."""
        self.running = [ticket for ticket in self.running if ticket.needs_batch]
        if self.next is not None and self.next.future.done():
            self.next, self.waiting = None, 0
        return bool(self.running or self.next)


class Scheduler:
    """Its thread starts with the first job. It stays, since cuDNN keeps its timed choices by thread."""

    def __init__(self, perceiver: Perceiver, closing: threading.Event) -> None:
        self._perceiver, self._closing = perceiver, closing
        self._lines: list[Line[Any]] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(
        self,
        engine: Engine,
        job: Job[T],
        size: int,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        index: int = 0,
    ) -> Future[T]:
        ticket = Ticket(job, progress, index)
        self._add(Line(engine, [ticket], 1, size, timeout))
        return ticket.future

    def stream(
        self,
        engine: Engine,
        jobs: Iterable[Job[T]],
        count: int,
        size: int,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Iterator[T]:
        """Yields what the `count` jobs return, in their order. `progress` runs in the caller's thread."""
        if threading.current_thread() is self._thread:
            raise HoifastError("a score, detector or progress function cannot wait for its own pipeline")
        events: SimpleQueue[Progress | None] = SimpleQueue()
        futures: dict[int, Future[T]] = {}

        def hold_if_ahead() -> None:
            # The whole line stops, not only its newcomers, so its batches do not depend on the caller's pace.
            with self._changed:
                done = [future.done() for future in futures.values()]
                line.held = any(done[:1]) and sum(done) > size
                self._changed.notify_all()

        def ticket(index: int, job: Job[T]) -> Ticket[T]:
            made = Ticket(job, progress and events.put, index)
            futures[index] = made.future
            made.future.add_done_callback(lambda _: hold_if_ahead())
            made.future.add_done_callback(lambda _: events.put(None))
            return made

        line = Line(engine, (ticket(*each) for each in enumerate(jobs)), count, size, timeout)
        self._add(line)
        try:
            for index in range(count):
                # A job's reports are all queued before its future is done.
                while not (index in futures and futures[index].done() and events.empty()):
                    if (event := events.get()) is not None and progress is not None:
                        progress(event)
                with self._changed:
                    outcome = futures.pop(index)
                hold_if_ahead()
                yield outcome.result()
        finally:
            with self._changed:
                for abandoned in line.unfinished():
                    abandoned.future.cancel()
                futures.clear()
                line.tickets, line.held = iter(()), False  # they refer back to this frame
                self._changed.notify_all()

    def activity(self) -> Activity:
        with self._changed:
            running = sum(not ticket.future.done() for line in self._lines for ticket in line.running)
            waiting = sum(line.waiting for line in self._lines if line.next and not line.next.future.done())
        return Activity(running, waiting)

    def close(self) -> None:
        """Fails the jobs that are left, after the step that is under way."""
        with self._changed:
            self._closing.set()
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _add(self, line: Line[Any]) -> None:
        if line.engine.device.type == "cpu" and threading.current_thread() is not self._thread:
            _dismiss_openmp_team()
        with self._changed:
            if self._closing.is_set():
                raise closed()
            self._lines.append(line)
            if self._thread is None or not self._thread.is_alive():  # a fork leaves it behind
                self._thread = threading.Thread(target=self._serve, name="hoifast", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _serve(self) -> None:
        while self._round():
            pass

    def _round(self) -> bool:
        """One step of the batch. No job outlives this frame, so an idle thread holds no model."""
        with self._changed:
            self._lines = [line for line in self._lines if line.tidy()]
            ending, now = self._closing.is_set(), time.monotonic()
            late = [line for line in self._lines if ending or now >= line.deadline]
            ended = [(ticket, line.timeout) for line in late for ticket in line.unfinished()]
            batches = {} if late else self._admit()
            if not (ending or late or batches):
                _dismiss_openmp_team()  # or it would slow the caller's own networks
                first = min((line.deadline for line in self._lines), default=math.inf)
                self._changed.wait(min(first - now, threading.TIMEOUT_MAX))
        # Futures run their callbacks, so they are settled outside the lock.
        for ticket, timeout in ended:
            ticket.fail(
                closed() if ending else DeadlineExceeded(f"the request was not done in {timeout:g} s")
            )
        for engine, tickets in batches.items():
            try:
                work(engine, self._perceiver, tickets)
            except BaseException as error:  # such as a fault of the device: no caller may be left waiting
                for ticket in tickets:
                    ticket.fail(HoifastError(f"the batch failed: {error!r}"))
        if ending:
            self._lines = []
        return not ending

    def _admit(self) -> dict[Engine, list[Ticket[Any]]]:
        """Fills the batch, from the call with the fewest jobs in it that has waited longest."""
        lines = [line for line in self._lines if not line.held]
        load = sum(len(line.running) / line.size for line in lines)
        while line := min(
            (each for each in lines if each.next), key=lambda each: len(each.running), default=None
        ):
            if (load := load + 1 / line.size) > 1 + 1e-9:
                break  # and no later one goes first, or a large image might wait for ever
            line.admit()
            for order in lines, self._lines:  # to the back, so that the calls take turns
                order.remove(line)
                order.append(line)
        batches: dict[Engine, list[Ticket[Any]]] = defaultdict(list)
        for line in lines:
            if line.running:
                batches[line.engine] += line.running
        return batches


def _dismiss_openmp_team() -> None:
    """Ends the calling thread's idle OpenMP threads. Its next parallel operation starts them again.

    Beside a second team, GNU OpenMP has more threads than cores and stops spinning, which makes a small
    network take 2.5 times as long.
    """
    if pause := getattr(ctypes.pythonapi, "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft


def closed() -> HoifastError:
    return HoifastError("the pipeline is closed")
