"""Runs jobs together. They join and leave the batch between steps, whatever stage each is at."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from hoifast.methods.job import DetectScene, Job, Operation, Postprocess, StepOnce
from hoifast.methods.null_text import NullTextState, tune
from hoifast.perception.perceiver import Perceiver
from hoifast.runtime.failures import detached, explained
from hoifast.sampling.state import SamplingState
from hoifast.sampling.step import advance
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
class JobHandle(Generic[T]):
    """A job and its outcome. The future stays pending to the end, so it can be cancelled at any step."""

    job: Job[T]
    progress: OnProgress | None = None
    index: int = 0
    future: Future[T] = field(default_factory=Future)
    operation: Operation | None = None  # what it waits for; None before it starts
    returned: bool = False  # its job has, though a `Postprocess` may still be at work

    def __post_init__(self) -> None:
        # `wait` and `as_completed` learn of a cancellation only from this call.
        self.future.add_done_callback(lambda done: done.cancelled() and done.set_running_or_notify_cancel())

    @property
    def needs_batch(self) -> bool:
        return not (self.returned or self.future.done())

    def resume(self, answer: object = None) -> None:
        try:
            self.operation = self.job.send(answer)
        except StopIteration as end:
            self.returned, outcome = True, end.value
            if isinstance(outcome, Postprocess):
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

    def report(self, state: SamplingState) -> None:
        if self.progress is not None:
            try:
                self.progress(Progress(self.index, state.label, state.step, state.steps))
            except BaseException as error:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(detached(explained(error)))


def step_batch(engine: Engine, perceiver: Perceiver, handles: Sequence[JobHandle[Any]]) -> None:
    """Gives each job one piece of what it waits for: a look, a denoising step, or both."""

    def gathered(kind: type, key: Callable[[Any], Hashable]) -> list[list[Any]]:
        groups = defaultdict(list)
        for handle in handles:
            if isinstance(handle.operation, kind) and handle.needs_batch:
                groups[key(handle.operation)].append(handle)
        return list(groups.values())

    def detect(detections: list[DetectScene]) -> Sequence[object]:
        requests = [each.request for each in detections]
        pictures = torch.stack([each.picture for each in detections])
        return perceiver.detect_scenes(pictures, [r.prompt for r in requests], [r.guidance for r in requests])

    def step(states: list[SamplingState]) -> Sequence[object]:
        if tunings := [state for state in states if isinstance(state, NullTextState) and not state.tuned]:
            tune(engine, tunings)
        advance(engine, states)
        return states

    with engine.exclusive():
        for handle in handles:
            if handle.operation is None:
                handle.resume()
        for group in gathered(DetectScene, lambda operation: operation.picture.shape):
            for handle, scene in _answered(detect, group):
                handle.resume(scene)
        for group in gathered(StepOnce, id):
            for handle, _ in _answered(lambda steps: step(steps[0].states)[:1], group):
                handle.resume()
        for group in gathered(SamplingState, lambda operation: operation.shape):
            for handle, state in _answered(step, group):
                handle.report(state)
                if state.step == state.steps and not handle.future.done():
                    handle.resume()
        engine.sync_previous_step()


def _answered(
    serve: Callable[[list[Any]], Sequence[Any]], group: list[JobHandle[Any]]
) -> list[tuple[Any, Any]]:
    """If a batch fails, as when memory runs out, its halves are tried. Only a job that fails alone ends."""
    try:
        return list(zip(group, serve([handle.operation for handle in group]), strict=True))
    except Exception as error:
        if len(group) == 1:
            group[0].fail(error)
            return []
    half = len(group) // 2
    return _answered(serve, group[:half]) + _answered(serve, group[half:])
