"""Makes a call's jobs. This runs in the caller's thread, so bad input is refused before any batch sees it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hoifast.imaging.edit import Edit
from hoifast.imaging.reading import ImageSource, read_image
from hoifast.methods.gecho import Canvas, Inpainting
from hoifast.methods.iir import Drafts, Refinement, Score
from hoifast.methods.job import Job, Postprocess
from hoifast.methods.state import JobState
from hoifast.request import InpaintRequest, Request, TaskName
from hoifast.result import Result
from hoifast.runtime.models import LoadedModel
from hoifast.runtime.registry import ModelRegistry
from hoifast_engines.engine import Engine


@dataclass(frozen=True)
class JobGroup:
    engine: Engine
    jobs: Iterable[Job[Any]]
    batch_size: int  # how many such jobs make a batch
    count: int = 1


def generate(
    models: ModelRegistry,
    requests: Sequence[Request],
    score: Score | None = None,
    drafts: Drafts | None = None,
) -> JobGroup:
    loaded = models.for_task("generate")
    sized = [loaded.resolve_size(request) for request in requests]
    models.load_perception(part for request in requests if request.rounds for part in request.guidance.parts)

    def job(request: Request, width: int, height: int) -> Job[Any]:
        state = Refinement(loaded.model, request, loaded.safety, score)
        return (yield from _with_result(loaded, "generate", state, state.generate(width, height, drafts)))

    batch_size = min((loaded.max_batch_size(size) for _, size in sized), default=1)
    return JobGroup(loaded.engine, (job(request, *size) for request, size in sized), batch_size, len(sized))


def variants(models: ModelRegistry, requests: Sequence[Request], score: Score | None) -> JobGroup:
    """One job, which takes the requests one after another so that they can share their drafts."""
    group = generate(models, requests, score, drafts={})

    def all_of_them() -> Job[list[Result]]:
        results = []
        for job in group.jobs:
            results.append((yield from job))
        return results

    return JobGroup(group.engine, [all_of_them()], group.batch_size)


def refine(
    models: ModelRegistry, image: ImageSource, request: Request, score: Score | None = None
) -> JobGroup:
    request, photo = request.for_refining(), read_image(image)
    loaded = models.for_task("generate")
    loaded.check_warmed(loaded.photo_sizes[0])
    state = Refinement(loaded.model, request, loaded.photo_safety(), score)
    models.load_perception(request.guidance.parts if request.rounds else ())
    job = _with_result(loaded, "refine", state, state.refine(photo, loaded.photo_sizes))
    return JobGroup(loaded.engine, [job], loaded.max_batch_size())


def inpaint(
    models: ModelRegistry,
    image: ImageSource,
    request: InpaintRequest,
    mask: ImageSource | None = None,
    object_mask: ImageSource | None = None,
    seeds: Iterable[int] | None = None,
) -> JobGroup:
    """A job for each of `seeds`, or for the request's own. They share one copy of the photo."""
    edit = Edit.of(image, request, mask, object_mask, has_adapter=models.adapter is not None)
    requests = [edit.request] if seeds is None else [edit.request.replace(seed=seed) for seed in seeds]
    loaded = models.for_task("inpaint")
    canvas, safety = Canvas(loaded.model, edit, loaded.photo_sizes), loaded.photo_safety()

    def job(request: InpaintRequest) -> Job[Any]:
        state = Inpainting(loaded.model, request, safety)
        return (yield from _with_result(loaded, "inpaint", state, state.paint(canvas)))

    return JobGroup(loaded.engine, map(job, requests), loaded.max_batch_size(), len(requests))


def _with_result(loaded: LoadedModel, task: TaskName, state: JobState, steps: Job[None]) -> Job[Any]:
    """Takes `steps`, which fill `state`, and gives the `Result`."""
    began = time.perf_counter()
    yield from steps

    def result() -> Result:
        if state.finish is not None:
            state.finish()
        return Result(
            state.request,
            tuple(state.rounds),
            loaded.origin.model_copy(update={"task": task}),
            loaded.source.path,
            {**state.timings, "total": time.perf_counter() - began},
            (*loaded.notes, *state.notes),
            state.trace,
        )

    return result() if state.finish is None else Postprocess(result)
