"""Makes a call's jobs. This runs in the caller's thread, so bad input is refused before any batch sees it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hoifast.errors import InputError, NotFinite, Option
from hoifast.imaging.composite import Composite
from hoifast.imaging.edit import Edit
from hoifast.imaging.masks import broken_part
from hoifast.imaging.reading import ImageSource, read_photo
from hoifast.methods import tasks
from hoifast.methods.gecho import Canvas, Inpainting
from hoifast.methods.job import Job, Postprocess
from hoifast.methods.job_state import JobState
from hoifast.methods.repair_state import NO_JUDGES, Judges, RepairState, Score
from hoifast.methods.tasks import Drafts
from hoifast.perception.findings import find
from hoifast.repairing.interfaces import Critic
from hoifast.repairing.loop import regions_to_try
from hoifast.request import InpaintRequest, Request, TaskName
from hoifast.result import Analysis, Result
from hoifast.runtime.models import LoadedModel
from hoifast.runtime.recipes import following_recipe
from hoifast.runtime.registry import ModelRegistry
from hoifast.sampling.base import R
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast.sampling.tensors import NO_TENSORS, TensorOptions
from hoifast.sampling.terms import Guide
from hoifast_engines.device import DeviceStream


@dataclass(frozen=True)
class JobGroup:
    engines: Sequence[DeviceStream]  # one for each job: a LoRA set has its own
    jobs: Iterable[Job[Any]]
    batch_size: int  # how many such jobs make a batch


def generate(
    models: ModelRegistry,
    requests: Sequence[Request],
    judges: Judges = NO_JUDGES,
    tensors: TensorOptions = NO_TENSORS,
    drafts: Drafts | None = None,
) -> JobGroup:
    if any(request.boxes for request in requests):
        raise InputError(Option("boxes"), " says what is broken in a photo: leave it out, or refine one")
    plain = models.for_task("generate")
    requests = _for_call(plain, requests, tensors)[1]
    sets = {name: models.for_task("generate", name) for name in {request.lora_set for request in requests}}
    sized = [plain.resolve_size(request) for request in requests]
    models.load_perception(part for request in requests if request.rounds for part in request.guidance.parts)

    def job(request: Request, width: int, height: int) -> Job[Any]:
        loaded = sets[request.lora_set]
        state = RepairState(
            loaded.model.with_tensors(tensors), request, loaded.safety, models.perceiver, judges
        )
        steps = tasks.generate(state, (width, height), loaded.photo_sizes, {} if drafts is None else drafts)
        return (yield from _with_result(loaded, "generate", state, steps))

    batch_size = min((plain.max_batch_size(size) for _, size in sized), default=1)
    engines = [sets[request.lora_set].engine for request in requests]
    return JobGroup(engines, (job(request, *size) for request, size in sized), batch_size)


class Variant(NamedTuple):
    """A request with its own `guide`, `critic` or `score`, in place of the call's."""

    request: Request
    guide: Guide | None = None
    critic: Critic | None = None
    score: Score | None = None


def variants(
    models: ModelRegistry, given: Sequence[Variant], judges: Judges, tensors: TensorOptions
) -> JobGroup:
    """One job, which takes the requests one after another so that they can share their drafts."""
    if len({each.request.lora_set for each in given}) > 1:
        raise InputError(Option("lora_set"), " should be the same in variants, which share a draft")
    group, drafts = generate(models, [each.request for each in given], judges, tensors), Drafts()
    own_jobs: list[Job[Any]] = []
    for request, guide, critic, score in given:
        own = replace(judges, critic=critic, score=score) if critic or score else judges
        own_jobs += generate(
            models, [request], own, tensors | {"guide": guide} if guide else tensors, drafts
        ).jobs

    def all_of_them() -> Job[list[Result]]:
        results = []
        for job in own_jobs:
            results.append((yield from job))
        return results

    return JobGroup(group.engines[:1] or [models.primary.engine], [all_of_them()], group.batch_size)


def refine(
    models: ModelRegistry,
    image: ImageSource,
    request: Request,
    judges: Judges = NO_JUDGES,
    mask: ImageSource | None = None,
    tensors: TensorOptions = NO_TENSORS,
    *,
    has_prompt: bool = True,
) -> JobGroup:
    request, photo = request.for_refining(), read_photo(image)
    regions = regions_to_try(broken_part(photo, request, mask), judges.regions)
    loaded = models.for_task("generate", request.lora_set)
    loaded.check_warmed(loaded.photo_sizes[0])
    loaded, request, has_prompt = following_recipe(loaded, photo, request, has_prompt)
    model, (request,) = _for_call(loaded, [request], tensors)
    state = RepairState(model, request, loaded.photo_safety(), models.perceiver, judges)
    state.judges = replace(judges, regions=regions)  # boxes are stored, so they get no note
    models.load_perception(request.guidance.parts if request.rounds else ())
    steps = tasks.refine(state, Composite(photo), loaded.photo_sizes, has_prompt=has_prompt)
    return JobGroup([loaded.engine], [_with_result(loaded, "refine", state, steps)], loaded.max_batch_size())


def analyze(models: ModelRegistry, image: ImageSource, request: Request) -> JobGroup:
    photo, loaded = Composite(read_photo(image)), models.primary
    models.load_perception(request.guidance.parts)

    def job() -> Job[Analysis]:
        state = RepairState(loaded.model, request.resolved(), None, models.perceiver, NO_JUDGES)
        seen = yield from state.analyze(photo)
        assert seen.scene is not None and seen.score is not None
        return Analysis(seen.score, seen.scene, tuple(find(seen.scene, faces=request.faces)))

    return JobGroup([loaded.engine], [job()], loaded.max_batch_size())


def inpaint(
    models: ModelRegistry,
    image: ImageSource,
    request: InpaintRequest,
    mask: ImageSource | None = None,
    object_mask: ImageSource | None = None,
    seeds: Iterable[int] | None = None,
    tensors: TensorOptions = NO_TENSORS,
) -> JobGroup:
    """A job for each of `seeds`, or for the request's own. They share one copy of the photo."""
    edit = Edit.of(image, request, mask, object_mask, has_adapter=models.adapter is not None)
    requests = [edit.request] if seeds is None else [edit.request.replace(seed=seed) for seed in seeds]
    loaded = models.for_task("inpaint", request.lora_set)
    model, requests = _for_call(loaded, requests, tensors)
    canvas, safety = Canvas(model, edit, loaded.photo_sizes), loaded.photo_safety()

    def job(request: InpaintRequest) -> Job[Any]:
        state = Inpainting(model, request, safety)
        return (yield from _with_result(loaded, "inpaint", state, state.paint(canvas)))

    return JobGroup([loaded.engine] * len(requests), map(job, requests), loaded.max_batch_size())


def _for_call(
    loaded: LoadedModel, requests: Sequence[R], tensors: TensorOptions
) -> tuple[Model | PipelineModel, list[R]]:
    """The model with the call's tensors, and the requests with the model's defaults."""
    if generator := tensors.get("generator"):
        if len(requests) > 1:
            raise InputError(Option("generator"), " gives one image's noise: give several images a seed each")
        requests = [request.replace(seed=generator.initial_seed() % 2**63) for request in requests]
    model = loaded.model.with_tensors(tensors)
    requests = [model.completed(request) for request in requests]
    guided = (isinstance(each, Request) and each.rounds and each.method != "resample" for each in requests)
    if "guide" in tensors and not all(guided):
        raise InputError(Option("guide"), " needs at least one round of ", Option("method", "pibg"))
    return model, requests


def _with_result(loaded: LoadedModel, task: TaskName, state: JobState, steps: Job[None]) -> Job[Any]:
    """Takes `steps`, which fill `state`, and gives the `Result`."""
    began = time.perf_counter()
    try:
        yield from steps
    except NotFinite as error:
        which = f"the image of {state.request.prompt[:100]!r} with seed {state.request.seed}"
        raise NotFinite(f"{which} failed: ", error.message) from None

    def result() -> Result:
        if state.finish is not None:
            state.finish()
        return Result(
            state.request,
            tuple(state.rounds),
            loaded.origin.model_copy(update={"task": task}),
            loaded.path,
            {**state.timings, "total": time.perf_counter() - began},
            (*loaded.notes, *state.request.repeats.differences(loaded.origin), *state.notes),
            state.trace,
            state.best_round,
            state.repair,
        )

    return result() if state.finish is None else Postprocess(result)
