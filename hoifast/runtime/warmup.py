"""Does ahead of time all that first requests would wait for."""

from collections.abc import Callable, Iterable
from typing import Literal, get_args

from PIL import Image

from hoifast.errors import InputError
from hoifast.imaging.crop import Size
from hoifast.loading.source import ModelTask
from hoifast.methods.inversion import offset_batch
from hoifast.methods.job import Job
from hoifast.presets import PartName
from hoifast.request import InpaintRequest, PlacementName, Request, checked_sizes
from hoifast.runtime import jobs
from hoifast.runtime.jobs import JobGroup
from hoifast.runtime.models import LoadedModel
from hoifast.runtime.registry import ModelRegistry
from hoifast_engines import probes
from hoifast_engines.engine import Engine

WarmTask = Literal["generate", "refine", "inpaint", "sag"]
WARM_TASKS: tuple[WarmTask, ...] = ("generate", "refine", "inpaint")


def warm_up(
    registry: ModelRegistry,
    run: Callable[[JobGroup], object],
    sizes: Iterable[Size],
    tasks: Iterable[WarmTask],
    parts: Iterable[PartName],
) -> None:
    """`run` takes a group of jobs on the thread that will serve the requests."""
    wanted, sizes = set(tasks), checked_sizes(sizes)
    if unknown := wanted - set(get_args(WarmTask)):
        raise InputError(f"tasks should be among {', '.join(get_args(WarmTask))}, not {unknown.pop()!r}")

    if "generate" in registry.tasks and wanted - {"inpaint"}:
        # Masks of ones make the round run, whatever the picture shows.
        trial = Request("", seed=0, steps=2, rounds=1, method="blur", guidance={"parts": tuple(parts)})
        loaded = registry.for_task("generate")
        if not isinstance(loaded.engine, Engine):
            trial = trial.replace(method="resample")
        own = _photo_sizes(loaded, sizes)
        for width, height in dict.fromkeys([*own, *sizes]):
            for each in _with_own_graphs(registry, "generate"):
                _prepare(each, run, (width, height), sag="sag" in wanted)
            run(jobs.generate(registry, [trial.replace(width=width, height=height)]))
        if "refine" in wanted:
            run(jobs.refine(registry, Image.new("RGB", own[0]), trial))
    if "inpaint" in wanted:
        loaded = registry.for_task("inpaint")
        for size in _photo_sizes(loaded, sizes):
            for each in _with_own_graphs(registry, "inpaint"):
                _prepare(each, run, size, sag=False)
            for placement in get_args(PlacementName) if registry.adapter else (None,):
                edit = InpaintRequest(
                    "a", object="a", box=(0, 0, *size), placement=placement, steps=2, seed=0
                )
                run(jobs.inpaint(registry, Image.new("RGB", size), edit))


def _with_own_graphs(registry: ModelRegistry, task: ModelTask) -> Iterable[LoadedModel]:
    """The task's model, and each of its LoRA sets that does not share its back end."""
    plain = registry.for_task(task)
    sets = registry.lora_sets.loaded.values() if plain is registry.primary else ()
    return {getattr(each.engine, "backend", None): each for each in (*sets, plain)}.values()


def _photo_sizes(loaded: LoadedModel, sizes: list[Size]) -> list[Size]:
    """The model's own size, and those of `sizes` with about its area. Photos are kept to them from now on."""
    native = loaded.model.native_size
    near = [size for size in (*loaded.warmed, *sizes) if 0.7 < size[0] * size[1] / native**2 < 1.4]
    chosen = sorted(
        {(native, native), *near}, key=lambda size: (abs(size[0] - size[1]), size[0] != native, size)
    )
    engine = loaded.engine
    if isinstance(engine, Engine) and engine.name != "torch" and not engine.backend.has_fallback:
        loaded.photo_sizes[:] = chosen  # for its LoRA sets too. On other engines, any size runs at once
    return chosen


def _prepare(loaded: LoadedModel, run: Callable[[JobGroup], object], size: Size, *, sag: bool) -> None:
    engine, rows = loaded.engine, loaded.max_batch_size(size)
    if not isinstance(engine, Engine):
        return
    if not loaded.model.inpaints:
        pixels = size[0] * size[1] // engine.networks.factor**2
        within_a_job = max(Request.model_fields["candidates"].default, offset_batch(pixels))
        rows = max(rows, min(within_a_job, engine.rows_that_fit(pixels)))

    def job() -> Job[None]:
        with engine.backend.preparing():
            probes.warm(engine, size, rows, sag=sag and engine.salient_unet is not None)
        yield from ()

    run(JobGroup([engine], [job()], 1))
    engine.backend.warmed = True
    loaded.warmed[size] = sag or loaded.warmed.get(size, False)
