"""Runs jobs together. They join and leave the batch between steps, whatever stage each is at."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Generic, TypeVar

import torch

from hoifast_engines.engine import Engine

from .errors import HoifastError
from .perception.perceiver import Perceiver
from .sampling.loop import advance
from .sampling.null_text import Tuning, tune
from .sampling.run import Pass
from .sampling.tasks import Look, Step, Task

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    image: int  # its place among the requests
    stage: str  # "draft", "round 1", "inversion", ...
    step: int
    steps: int


class Batch(Generic[T]):
    """The state of one call. Other threads' calls take turns with it on the engine, a step at a time."""

    def __init__(
        self, engine: Engine, perceiver: Perceiver, progress: Callable[[Progress], None] | None
    ) -> None:
        self.engine, self.perceiver, self.progress = engine, perceiver, progress
        self.jobs: dict[int, Generator[Task, Any, T]] = {}
        self.tasks: dict[int, Task] = {}
        self.finished: dict[int, T | HoifastError] = {}
        self.reports: list[Progress] = []

    def run(self, jobs: Iterable[Generator[Task, Any, T]], size: int) -> Iterator[T]:
        """Yields what the jobs return, in their order, with at most `size` under way."""
        waiting = enumerate(jobs)
        for index in count():
            while index not in self.finished:
                joining = dict(islice(waiting, size - len(self.jobs)))
                self.jobs |= joining
                if not self.jobs:
                    return
                with self.engine.turn():
                    for newcomer in joining:
                        self._resume(newcomer)
                    self._work()
                while self.reports:  # outside the turn, so that a slow callback holds no one else up
                    report = self.reports.pop(0)
                    if self.progress is not None:
                        self.progress(report)
            outcome = self.finished.pop(index)
            if isinstance(outcome, HoifastError):
                raise outcome
            yield outcome

    def _work(self) -> None:
        """Gives every job that is under way one piece of what it waits for."""
        looks: dict[tuple[int, ...], dict[int, Look]] = defaultdict(dict)
        passes: dict[tuple[int, ...], dict[int, Pass]] = defaultdict(dict)
        for index, task in list(self.tasks.items()):
            match task:
                case Look():
                    looks[task.picture.shape][index] = task
                case Pass():
                    passes[task.shape][index] = task
                case Step():
                    advance(self.engine, task.passes)
                    self._resume(index)
        for alike in looks.values():
            self._look(alike)
        for together in passes.values():
            self._step(together)

    def _look(self, looks: dict[int, Look]) -> None:
        scenes = self.perceiver.look(
            torch.stack([look.picture for look in looks.values()]),
            [look.request.prompt for look in looks.values()],
            [look.request.guidance for look in looks.values()],
        )
        for index, scene in zip(looks, scenes, strict=True):
            self._resume(index, scene)

    def _step(self, passes: dict[int, Pass]) -> None:
        if tunings := [p for p in passes.values() if isinstance(p, Tuning)]:
            tune(self.engine, tunings)
        advance(self.engine, list(passes.values()))
        for index, p in passes.items():
            self.reports.append(Progress(index, p.label, p.step, p.steps))
            if p.step == p.steps:
                self._resume(index)

    def _resume(self, index: int, answer: object = None) -> None:
        try:
            self.tasks[index] = self.jobs[index].send(answer)
        except (StopIteration, HoifastError) as end:  # a failure waits its turn, so earlier images arrive
            self.finished[index] = end.value if isinstance(end, StopIteration) else end
            del self.jobs[index]
            self.tasks.pop(index, None)
