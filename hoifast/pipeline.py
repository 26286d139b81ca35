"""The entry point for programs: load a model once, then ask it for images, from any thread or event loop."""

from __future__ import annotations

import asyncio
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import torch

from hoifast.errors import InputError
from hoifast.imaging.reading import ImageSource
from hoifast.loading.source import MINI, Lora, ModelTask
from hoifast.methods.iir import Score
from hoifast.methods.job import Job
from hoifast.perception.instances import Detector
from hoifast.perception.perceiver import Perceiver
from hoifast.presets import PartName
from hoifast.request import DtypeName, EngineName, InpaintRequest, Request, checked_sizes
from hoifast.result import Result
from hoifast.runtime.executor import OnProgress
from hoifast.runtime.failures import explained_failures
from hoifast.runtime.jobs import JobGroup, ModelRegistry
from hoifast.runtime.models import Runtime
from hoifast.runtime.scheduler import Activity, Scheduler
from hoifast.runtime.warmup import WARM_TASKS, WarmTask, warm_up
from hoifast.sampling.model import Model
from hoifast_engines import selection
from hoifast_engines.engine import device_lock

if TYPE_CHECKING:
    from hoifast.perception.pose import PoseModel


class Pipeline:
    """Make one with `load`. It keeps nothing of a request, and batches the requests of all its callers.

    In each call, `options` are the fields of the request, `progress` gets a `Progress` after each step, and
    `timeout` is the most seconds that it may take. `score(image, scene)` replaces the pose score.
    """

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry, self._scheduler = registry, Scheduler(registry.perceiver, registry.runtime.closing)
        self._stop = weakref.finalize(self, self._scheduler.close)
        first = registry.first()
        self.name, self.engine, self.device = first.origin.model, first.origin.engine, first.engine.device
        self.native_size, self.batch_size = first.engine.networks.native_size, first.max_batch_size()
        self.tasks, self.has_adapter = registry.tasks, registry.adapter is not None

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        *,
        task: ModelTask | None = None,
        engine: EngineName = "auto",
        device: str | torch.device = "auto",
        dtype: DtypeName = "auto",
        loras: Iterable[Lora | str | Path] = (),
        model_config: str | Path | None = None,
        inpaint_model: str | Path | None = None,
        adapter: str | Path | None = None,
        adapter_lora: float = 1.0,
        safety_checker: bool = True,
        batch_size: int | None = None,
        detector: Detector | str | Path | None = None,
        pose_model: PoseModel | str | Path | None = None,
        hand_model: PoseModel | str | Path | None = None,
        animal_model: PoseModel | str | Path | None = None,
    ) -> Self:
        """`model` is a hub name, a diffusers folder, a `.safetensors` file or "mini".

        `task` picks its default, and refuses the other kind of checkpoint. A LoRA is a `Lora` or
        "PATH[:SCALE]". The detector, the pose models and `inpaint_model` load when first needed.
        """
        names = (
            ("engine", engine, EngineName),
            ("dtype", dtype, DtypeName),
            ("task", task or "generate", ModelTask),
        )
        for name, value, allowed in names:
            if value not in get_args(allowed):
                raise InputError(f"{name} should be one of {', '.join(get_args(allowed))}, not {value!r}")
        _check_batch_size(batch_size)
        loras = [loras] if isinstance(loras, Lora | str | Path) else loras
        merged = [Lora.of(lora) for lora in loras]
        if model == "mini":
            detector, pose_model = detector or MINI / "segmenter.onnx", pose_model or MINI / "pose.onnx"
        target = find_device(device, engine)
        runtime = Runtime(engine, target, selection.choose_dtype(dtype, target), safety_checker, batch_size)
        perceiver = Perceiver(target, detector, pose_model, hand_model, animal_model)
        with explained_failures():
            selection.choose_backend(engine, target, runtime.dtype)  # before any download
        return cls(
            ModelRegistry(
                runtime, perceiver, model, task, model_config, merged, inpaint_model, adapter, adapter_lora
            )
        )

    # Calls that wait. `progress` runs in the caller's thread, and raising from it cancels the call.

    def generate(self, prompt: str | Request, *, score: Score | None = None, **options: Any) -> Result:
        return self._wait(self._registry.generate, prompt, score=score, **options)

    def refine(
        self, image: ImageSource, prompt: str | Request, *, score: Score | None = None, **options: Any
    ) -> Result:
        """Improves a picture of any size. Away from the guided regions it keeps its own pixels."""
        return self._wait(self._registry.refine, image, prompt, score=score, **options)

    def inpaint(
        self,
        image: ImageSource,
        prompt: str | InpaintRequest,
        *,
        mask: ImageSource | None = None,
        object_mask: ImageSource | None = None,
        **options: Any,
    ) -> Result:
        """Repaints `mask` or `box=` in a picture of any size, with `object=` in it."""
        return self._wait(
            self._registry.inpaint, image, prompt, mask=mask, object_mask=object_mask, **options
        )

    def inpaint_seeds(
        self,
        image: ImageSource,
        prompt: str | InpaintRequest,
        seeds: Iterable[int],
        *,
        mask: ImageSource | None = None,
        object_mask: ImageSource | None = None,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Yields the same inpainting for each seed in order, sampled in batches."""
        group = self._registry.inpaint(image, prompt, seeds, mask=mask, object_mask=object_mask, **options)
        return self._results(group, group.size, progress, timeout)

    def generate_many(self, requests: Iterable[Request | str], **options: Any) -> list[Result]:
        """All that `stream` yields."""
        return list(self.stream(requests, **options))

    def stream(
        self,
        requests: Iterable[Request | str],
        *,
        batch_size: int | None = None,
        score: Score | None = None,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Iterator[Result]:
        """Yields each request's result in order, sampling `batch_size` images at a time."""
        _check_batch_size(batch_size)
        group = self._registry.generate_all(requests, score)
        return self._results(group, batch_size or group.size, progress, timeout)

    # Calls that return a future at once. `progress` runs on the pipeline's thread, between steps.

    def submit(self, prompt: str | Request, **options: Any) -> Future[Result]:
        return self._submit(self._registry.generate, prompt, **options)[0]

    def submit_many(self, requests: Iterable[Request | str], **options: Any) -> list[Future[Result]]:
        return self._submit(self._registry.generate_all, requests, **options)

    def submit_refine(self, image: ImageSource, prompt: str | Request, **options: Any) -> Future[Result]:
        return self._submit(self._registry.refine, image, prompt, **options)[0]

    def submit_inpaint(
        self, image: ImageSource, prompt: str | InpaintRequest, **options: Any
    ) -> Future[Result]:
        return self._submit(self._registry.inpaint, image, prompt, **options)[0]

    def submit_inpaint_seeds(
        self, image: ImageSource, prompt: str | InpaintRequest, seeds: Iterable[int], **options: Any
    ) -> list[Future[Result]]:
        return self._submit(self._registry.inpaint, image, prompt, seeds, **options)

    def submit_variants(self, requests: Sequence[Request], **options: Any) -> Future[list[Result]]:
        """Requests that differ only in how they improve a draft share it, and what was found in it."""
        return self._submit(self._registry.variants, requests, **options)[0]

    # Coroutines. `progress` runs on the event loop, and cancelling the task cancels the job.

    async def agenerate(self, prompt: str | Request, **options: Any) -> Result:
        return await self._await(self._registry.generate, prompt, **options)

    async def arefine(self, image: ImageSource, prompt: str | Request, **options: Any) -> Result:
        return await self._await(self._registry.refine, image, prompt, **options)

    async def ainpaint(self, image: ImageSource, prompt: str | InpaintRequest, **options: Any) -> Result:
        return await self._await(self._registry.inpaint, image, prompt, **options)

    def activity(self) -> Activity:
        return self._scheduler.activity()

    def warmup(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        *,
        tasks: Iterable[WarmTask] = WARM_TASKS,
        parts: Iterable[PartName] = ("body",),
    ) -> None:
        """Loads, builds and records all that requests at each (width, height) need.

        From then on an engine that builds graphs refuses other sizes.
        """
        warm_up(self._registry, lambda group: list(self._results(group, 1, None, None)), sizes, tasks, parts)

    def build_engines(self, sizes: Iterable[tuple[int, int]] = (), *, pose: bool = True) -> None:
        """Builds now what first use would, for images of each (width, height); by default the model's own."""
        loaded = self._registry.first()
        checked = checked_sizes(sizes)
        with explained_failures():
            selection.build(loaded.engine, checked)
            if pose and not loaded.source.inpainting:
                self._registry.perceiver.load(exclusive=loaded.engine.exclusive)

    def close(self) -> None:
        """Fails the requests that are not done, and frees the models' memory."""
        self._stop()
        self._registry.close()
        self._scheduler = Scheduler(self._registry.perceiver, self._registry.runtime.closing)
        gc.collect()
        with device_lock(self.device):
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _model(self) -> Model:
        return self._registry.first().model

    def _results(
        self, group: JobGroup, size: int, progress: OnProgress | None, timeout: float | None
    ) -> Iterator[Any]:
        yield from self._scheduler.stream(group.engine, group.jobs, group.count, size, progress, timeout)

    def _wait(
        self,
        make: Callable[..., JobGroup],
        *given: Any,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Result:
        group = make(*given, **options)
        (result,) = self._results(group, group.size, progress, timeout)
        return result

    def _submit(
        self,
        make: Callable[..., JobGroup],
        *given: Any,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Future[Any]]:
        return self._start(make(*given, **options), progress, timeout)

    def _start(
        self, group: JobGroup, progress: OnProgress | None, timeout: float | None
    ) -> list[Future[Any]]:
        return [
            self._scheduler.submit(group.engine, job, group.size, progress, timeout, index)
            for index, job in enumerate(map(self._keeping_alive, group.jobs))
        ]

    async def _await(
        self,
        make: Callable[..., JobGroup],
        *given: Any,
        progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Result:
        loop = asyncio.get_running_loop()
        group = await asyncio.to_thread(make, *given, **options)  # it may decode a photo, or load a model

        def report(*arguments: Any) -> None:
            loop.call_soon_threadsafe(progress, *arguments)  # type: ignore[arg-type]

        return await asyncio.wrap_future(self._start(group, progress and report, timeout)[0])

    def _keeping_alive(self, job: Job[Any]) -> Job[Any]:
        """Its frame holds the pipeline, which would close itself if the caller kept only the future."""
        return (yield from job)


def find_device(name: str | torch.device, engine: str = "auto") -> torch.device:
    try:
        return selection.choose_device("cpu" if (engine, name) == ("onnx", "auto") else name)
    except ValueError as error:
        raise InputError(str(error)) from None


def _check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size should be at least 1, not {batch_size}")
