"""Runs jobs together. They join and leave the batch between steps, whatever stage each is at."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from hoifast.methods.job import (
    DetectScenes,
    Job,
    Operation,
    Postprocess,
    RunPipeline,
    SampleTogether,
    StepOnce,
)
from hoifast.methods.null_text import NullTextState, tune
from hoifast.perception.perceiver import Perceiver
from hoifast.runtime.detection import detect
from hoifast.runtime.failures import GuardedFuture, detached, explained
from hoifast.sampling.state import SamplingState
from hoifast.sampling.step import advance
from hoifast_engines.device import DeviceStream
from hoifast_engines.engine import Engine
from hoifast_engines.memory import is_out_of_memory

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """How far one image has come. A `progress` function gets one after each step."""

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
    future: Future[T] = field(default_factory=GuardedFuture)
    operation: Operation | Future[Any] | None = None  # what it waits for; None before it starts
    returned: bool = False  # its job has, though a `Postprocess` may still be at work
    overdue: Callable[[], bool] = bool  # whether the scheduler is waiting to end it

    def __post_init__(self) -> None:
        # `wait` and `as_completed` learn of a cancellation only from this call.
        self.future.add_done_callback(lambda done: done.cancelled() and done.set_running_or_notify_cancel())

    @property
    def needs_batch(self) -> bool:
        return not (self.returned or self.future.done())

    @property
    def pending(self) -> Future[Any] | None:
        """The answer that another thread is still working on."""
        return self.operation if isinstance(self.operation, Future) and not self.operation.done() else None

    def resume(self, answer: object = None) -> None:
        try:
            operation = self.job.send(answer.result() if isinstance(answer, Future) else answer)
            self.operation = (
                SampleTogether([operation]) if isinstance(operation, SamplingState) else operation
            )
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

    def report(self, stage: str, step: int, steps: int) -> None:
        if self.progress is not None:
            try:
                self.progress(Progress(self.index, stage, step, steps))
            except BaseException as error:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(detached(explained(error)))


def step_batch(engine: DeviceStream, perceiver: Perceiver, handles: Sequence[JobHandle[Any]]) -> None:
    """Gives each job one piece of what it waits for: a detection, a denoising step, or both."""

    def gathered(kind: type, key: Callable[[Any], Hashable]) -> list[list[Any]]:
        groups = defaultdict(list)
        for handle in handles:
            if isinstance(handle.operation, kind) and handle.needs_batch:
                groups[key(handle.operation)].append(handle)
        return list(groups.values())

    def step(operations: list[SampleTogether] | list[StepOnce]) -> Sequence[object]:
        assert isinstance(engine, Engine)
        states = [state for each in operations for state in each.states if state.step < state.steps]
        if untuned := [state for state in states if isinstance(state, NullTextState) and not state.tuned]:
            tune(engine, untuned)
        (advance if len(operations) > 1 else _advance_in_parts)(engine, states)
        return operations

    with engine.exclusive():
        for handle in handles:
            if handle.operation is None or isinstance(handle.operation, Future):
                handle.resume(handle.operation)
        for group in gathered(DetectScenes, lambda operation: operation.pictures.shape[1:]):
            for handle, scenes in _answered(partial(detect, perceiver), group):
                if isinstance(scenes, Future):
                    handle.operation = scenes  # the scheduler brings it back when that is done
                else:
                    handle.resume(scenes)
        for group in gathered(StepOnce, id):
            for handle, _ in _answered(step, group):
                handle.resume()
        for group in gathered(SampleTogether, lambda operation: operation.longest.batch_key):
            answers = (each for batch in _batches(engine, group) for each in _answered(step, batch))
            for handle, stepped in answers:
                state = stepped.longest
                handle.report(state.label, state.step, state.steps)
                if state.step == state.steps and not handle.future.done():
                    handle.resume()
        for (handle,) in gathered(RunPipeline, id):
            _run_pipeline(handle)
        engine.sync_previous_step()


def _advance_in_parts(engine: Engine, states: Sequence[SamplingState]) -> None:
    """One job's states, such as a region's candidates, in halves if they do not fit in memory."""
    try:
        if len(states) <= engine.rows_that_fit(states[0].latent.shape[:2].numel()):
            return advance(engine, states)
    except RuntimeError as error:
        if len(states) == 1 or not is_out_of_memory(error):
            raise
    half = len(states) // 2  # outside the handler, whose traceback holds the tensors
    _advance_in_parts(engine, states[:half])
    return _advance_in_parts(engine, states[half:])


class _Interrupted(Exception):
    """Ends a diffusers pipeline's loop from within its callback."""


def _run_pipeline(handle: JobHandle[Any]) -> None:
    operation = handle.operation
    assert isinstance(operation, RunPipeline)

    def on_step(step: int, steps: int) -> None:
        handle.report(operation.label, step, steps)
        if handle.future.done() or handle.overdue():
            raise _Interrupted

    try:
        handle.resume(operation.call(on_step))
    except _Interrupted:
        pass
    except BaseException as error:
        handle.fail(error)


def _batches(engine: DeviceStream, group: list[Any]) -> list[list[Any]]:
    """The scheduler counts a job as one row. Jobs that sample several are spread over several batches."""
    pixels = group[0].operation.states[0].latent.shape[:2].numel()
    limit, rows = max(len(group), engine.batch_rows(pixels)), math.inf
    batches: list[list[Any]] = []
    for handle in group:
        rows += (own := len(handle.operation.states))
        if rows > limit:
            batches.append([])
            rows = own
        batches[-1].append(handle)
    return batches


def _answered(
    serve: Callable[[list[Any]], Sequence[Any]], group: list[JobHandle[Any]]
) -> list[tuple[Any, Any]]:
    """If a batch fails, as when memory runs out, its halves are tried. Only a job that fails alone ends."""
    try:
        return list(zip(group, serve([handle.operation for handle in group]), strict=True))
    except BaseException as error:  # a caller's detector may raise anything
        if len(group) == 1:
            group[0].fail(error)
            return []
    half = len(group) // 2
    return _answered(serve, group[:half]) + _answered(serve, group[half:])
