"""Runs jobs together. They join and leave the batch between steps, whatever stage each is at."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from hoifast.failures import detached, explained
from hoifast.perception.perceiver import Perceiver
from hoifast.sampling.loop import advance
from hoifast.sampling.null_text import Tuning, tune
from hoifast.sampling.run import Pass
from hoifast.sampling.tasks import Later, Look, Step, Task
from hoifast_engines.engine import Engine

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    image: int  # its place among the requests
    stage: str  # "draft", "round 1", "inversion", ...
    step: int
    steps: int


OnProgress = Callable[[Progress], None]


@dataclass(eq=False)
class Ticket(Generic[T]):
    """A job and its outcome. The future stays pending to the end, so it can be cancelled at any step."""

    job: Generator[Task, Any, T]
    progress: OnProgress | None = None
    index: int = 0
    future: Future[T] = field(default_factory=Future)
    task: Task | None = None  # what it waits for; None before it starts
    returned: bool = False  # its job has, though a `Later` may still be at work

    def __post_init__(self) -> None:
        # `wait` and `as_completed` learn of a cancellation only from this call.
        self.future.add_done_callback(lambda done: done.cancelled() and done.set_running_or_notify_cancel())

    @property
    def needs_batch(self) -> bool:
        return not (self.returned or self.future.done())

    def resume(self, answer: object = None) -> None:
        try:
            self.task = self.job.send(answer)
        except StopIteration as end:
            self.returned, outcome = True, end.value
            if isinstance(outcome, Later):
                threading.Thread(target=self._settle, args=[outcome.finish], name="hoifast-finish").start()
            else:
                self._settle(lambda: outcome)
        except BaseException as error:
            self.fail(error)

    def _settle(self, outcome: Callable[[], T]) -> None:
        try:
            self.future.set_result(outcome())
        except BaseException as error:  # which may be that it was cancelled just now
            self.fail(error)

    def report(self, p: Pass) -> None:
        if self.progress is not None:
            try:
                self.progress(Progress(self.index, p.label, p.step, p.steps))
            except BaseException as error:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(detached(explained(error)))


def work(engine: Engine, perceiver: Perceiver, tickets: Sequence[Ticket[Any]]) -> None:
    """Gives each job one piece of what it waits for: a look, a denoising step, or both."""

    def gathered(kind: type, key: Callable[[Any], Hashable]) -> list[list[Any]]:
        groups = defaultdict(list)
        for ticket in tickets:
            if isinstance(ticket.task, kind) and ticket.needs_batch:
                groups[key(ticket.task)].append(ticket)
        return list(groups.values())

    def look(looks: list[Look]) -> Sequence[object]:
        requests = [each.request for each in looks]
        pictures = torch.stack([each.picture for each in looks])
        return perceiver.look(pictures, [r.prompt for r in requests], [r.guidance for r in requests])

    def step(passes: list[Pass]) -> Sequence[object]:
        if tunings := [p for p in passes if isinstance(p, Tuning) and not p.tuned]:
            tune(engine, tunings)
        advance(engine, passes)
        return passes

    with engine.turn():
        for ticket in tickets:
            if ticket.task is None:
                ticket.resume()
        for group in gathered(Look, lambda task: task.picture.shape):
            for ticket, scene in _answered(look, group):
                ticket.resume(scene)
        for group in gathered(Step, id):
            for ticket, _ in _answered(lambda steps: step(steps[0].passes)[:1], group):
                ticket.resume()
        for group in gathered(Pass, lambda task: task.shape):
            for ticket, p in _answered(step, group):
                ticket.report(p)
                if p.step == p.steps and not ticket.future.done():
                    ticket.resume()
        engine.pace()


def _answered(serve: Callable[[list[Any]], Sequence[Any]], group: list[Ticket[Any]]) -> list[tuple[Any, Any]]:
    """If a batch fails, as when memory runs out, its halves are tried. Only a job that fails alone ends."""
    try:
        return list(zip(group, serve([ticket.task for ticket in group]), strict=True))
    except Exception as error:
        if len(group) == 1:
            group[0].fail(error)
            return []
    half = len(group) // 2
    return _answered(serve, group[:half]) + _answered(serve, group[half:])
