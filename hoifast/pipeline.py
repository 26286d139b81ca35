"""The entry point for programs: load a model once, then ask it for images, from any thread or event loop."""

from __future__ import annotations

import asyncio
import gc
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import torch

from hoifast.errors import InputError
from hoifast.imaging.reading import ImageSource
from hoifast.loading.source import Lora, ModelTask
from hoifast.loading.spec import ModelSpec, check_batch_size
from hoifast.methods.job import Job
from hoifast.methods.repair_state import Judges, Score
from hoifast.perception.instances import Detector
from hoifast.perception.pose import PoseModel
from hoifast.presets import PartName
from hoifast.repairing.interfaces import Critic
from hoifast.repairing.records import Regions
from hoifast.repairing.yolo import load_regions
from hoifast.request import (
    DtypeName,
    EngineName,
    InpaintOptions,
    InpaintRequest,
    Request,
    RequestOptions,
    checked_sizes,
)
from hoifast.result import Analysis, Result
from hoifast.runtime import assembly, jobs
from hoifast.runtime.executor import OnProgress
from hoifast.runtime.failures import explained_failures
from hoifast.runtime.jobs import JobGroup, Variant
from hoifast.runtime.registry import ModelRegistry
from hoifast.runtime.scheduler import Activity, OnError, Scheduler
from hoifast.runtime.warmup import WARM_TASKS, WarmTask, warm_up
from hoifast.sampling.tensors import TENSOR_OPTIONS, TensorOptions, tensors_in
from hoifast_engines import selection
from hoifast_engines.device import device_lock
from hoifast_engines.engine import Engine

T = TypeVar("T")
JUDGES = "score", "critic", "regions"


class CallOptions(RequestOptions, TensorOptions, total=False):
    """The fields of a `Request`, and how the call runs."""

    score: Score | None  # replaces the pose score: a finite number from (image, scene), higher for better
    critic: Critic | None  # replaces `PoseCritic`, which finds the regions and ranks their candidates
    regions: Regions | Path | str | None  # what to repaint, or a function or YOLO export that finds it
    progress: OnProgress | None  # gets a `Progress` after each step
    timeout: float | None  # the most seconds that the call may take, waiting included


class RefineCallOptions(CallOptions, total=False):
    mask: ImageSource | None  # what is broken, in place of `boxes`


class InpaintCallOptions(InpaintOptions, TensorOptions, total=False):
    """The fields of an `InpaintRequest`, its masks, and how the call runs."""

    mask: ImageSource | None  # what to repaint
    object_mask: ImageSource | None  # where the object goes
    progress: OnProgress | None
    timeout: float | None


class Pipeline:
    """Make one with `load` or `from_pipe`. It keeps nothing of a request, and batches those of all callers.

    Each task has a call that waits, one that returns a future, and a coroutine. They take the same options.
    """

    def __init__(self, models: ModelRegistry) -> None:
        self.models, self._scheduler = models, Scheduler(models.perceiver, models.runtime.closing)
        self._stop = weakref.finalize(self, self._scheduler.close)
        primary = models.primary
        self.name, self.engine = primary.origin.model, primary.origin.engine
        self.device, self.batch_size = primary.engine.device, primary.max_batch_size()
        self.native_size = primary.model.native_size
        self.tasks, self.has_adapter = models.tasks, models.adapter is not None
        self.lora_sets = tuple(models.lora_sets.loaded)

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        *,
        revision: str | None = None,
        task: ModelTask | None = None,
        engine: EngineName = "auto",
        device: str | torch.device = "auto",
        dtype: DtypeName = "auto",
        loras: Iterable[Lora | str | Path] = (),
        lora_sets: Mapping[str, Iterable[Lora | str | Path]] | None = None,
        model_config: str | Path | None = None,
        vae: str | Path | None = None,
        clip_skip: int | None = None,
        embeddings: Iterable[str | Path] = (),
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
        A request chooses one of `lora_sets` by its `lora_set`, and gets those LoRAs beside `loras`.
        `revision` pins a hub model. `clip_skip` counts as in A1111: 2 is the last layer but one.
        """
        options = {name: value for name, value in locals().items() if name != "cls"}
        return cls.from_spec(ModelSpec.of(**options))

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Self:
        """As `load`, with its arguments as one value."""
        return cls(ModelRegistry(spec))

    @classmethod
    def from_pipe(
        cls,
        pipe: Any,
        *,
        engine: EngineName = "auto",
        clip_skip: int | None = None,
        safety_checker: bool = True,
        batch_size: int | None = None,
        detector: Detector | str | Path | None = None,
        pose_model: PoseModel | str | Path | None = None,
        hand_model: PoseModel | str | Path | None = None,
        animal_model: PoseModel | str | Path | None = None,
    ) -> Self:
        """Takes a diffusers pipeline as it is now: its device, precision, LoRAs and scheduler.

        `pipe` is not changed. A network that cannot be lowered exactly is shared with it, and results say so.
        Call this again after changing `pipe`.
        """
        options = {name: value for name, value in locals().items() if name not in ("cls", "pipe")}
        return cls(ModelRegistry(assembly.spec_of(pipe, **options), pipe))

    # Calls that wait. `progress` runs in the caller's thread, and raising from it cancels the call.

    def generate(self, prompt: str | Request, **options: Unpack[CallOptions]) -> Result:
        """Makes a picture of `prompt`, and repairs its limbs and contacts."""
        return self._wait(self._generating([prompt], options), options)

    def refine(
        self, image: ImageSource, prompt: str | Request | None = None, **options: Unpack[RefineCallOptions]
    ) -> Result:
        """Repairs a picture of any size. Away from the repaired regions it keeps its own pixels.

        With no `prompt` it takes the one stored in the picture, else makes one from what it detects.
        """
        return self._wait(self._refining(image, prompt, options), options)

    def analyze(
        self, image: ImageSource, prompt: str | Request = "", **options: Unpack[RequestOptions]
    ) -> Analysis:
        """Scores a picture and lists its joints and hands of low confidence. It changes nothing."""
        return self._wait(jobs.analyze(self.models, image, Request.of(prompt, options)), {})

    def inpaint(
        self, image: ImageSource, prompt: str | InpaintRequest, **options: Unpack[InpaintCallOptions]
    ) -> Result:
        """Repaints `mask` or `box` in a picture of any size, with `object` in it."""
        return self._wait(self._inpainting(image, prompt, options), options)

    def inpaint_seeds(
        self,
        image: ImageSource,
        prompt: str | InpaintRequest,
        seeds: Iterable[int],
        *,
        on_error: OnError | None = None,
        **options: Unpack[InpaintCallOptions],
    ) -> Generator[Result, None, None]:
        """Yields the same inpainting for each seed in order, in batches. `on_error` is as in `stream`."""
        return self._stream(self._inpainting(image, prompt, options, seeds), options, on_error=on_error)

    def generate_many(
        self,
        requests: Iterable[Request | str],
        *,
        batch_size: int | None = None,
        on_error: OnError | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Result]:
        """All that `stream` yields, as a list."""
        return list(self.stream(requests, batch_size=batch_size, on_error=on_error, **options))

    def stream(
        self,
        requests: Iterable[Request | str],
        *,
        batch_size: int | None = None,
        on_error: OnError | None = None,
        **options: Unpack[CallOptions],
    ) -> Generator[Result, None, None]:
        """Yields each request's result in order, `batch_size` at a time. `options` apply to every request.

        An image that comes out as NaN ends the stream with `NotFinite`, unless `on_error` takes that error.
        """
        check_batch_size(batch_size)
        return self._stream(self._generating(requests, options), options, batch_size, on_error)

    # Calls that return a future at once. `progress` runs on the pipeline's thread, between steps.

    def submit(self, prompt: str | Request, **options: Unpack[CallOptions]) -> Future[Result]:
        """`generate`, as a future."""
        return self._submit(self._generating([prompt], options), options)[0]

    def submit_many(
        self, requests: Iterable[Request | str], **options: Unpack[CallOptions]
    ) -> list[Future[Result]]:
        """`generate_many`, as a future for each request."""
        return self._submit(self._generating(requests, options), options)

    def submit_refine(
        self, image: ImageSource, prompt: str | Request | None = None, **options: Unpack[RefineCallOptions]
    ) -> Future[Result]:
        """`refine`, as a future."""
        return self._submit(self._refining(image, prompt, options), options)[0]

    def submit_analyze(
        self,
        image: ImageSource,
        prompt: str | Request = "",
        *,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Future[Analysis]:
        """`analyze`, as a future."""
        group = jobs.analyze(self.models, image, Request.of(prompt, options))
        return self._submit(group, {"timeout": timeout})[0]

    def submit_inpaint(
        self, image: ImageSource, prompt: str | InpaintRequest, **options: Unpack[InpaintCallOptions]
    ) -> Future[Result]:
        """`inpaint`, as a future."""
        return self._submit(self._inpainting(image, prompt, options), options)[0]

    def submit_inpaint_seeds(
        self,
        image: ImageSource,
        prompt: str | InpaintRequest,
        seeds: Iterable[int],
        **options: Unpack[InpaintCallOptions],
    ) -> list[Future[Result]]:
        """`inpaint_seeds`, as a future for each seed. They share one copy of the photo."""
        return self._submit(self._inpainting(image, prompt, options, seeds), options)

    def submit_variants(
        self, requests: Sequence[Request | Variant], **options: Unpack[CallOptions]
    ) -> Future[list[Result]]:
        """Requests that differ only in how they improve a draft share it, and what was found in it."""
        given = [each if isinstance(each, Variant) else Variant(each) for each in requests]
        given = [each._replace(request=_requests([each.request], options)[0]) for each in given]
        group = jobs.variants(self.models, given, _judges(options), tensors_in(options))
        return self._submit(group, options)[0]

    def submit_job(self, job: Job[T]) -> Future[T]:
        """Runs a method of your own in the batch, on the primary model: see `hoifast.methods.job`."""
        return self._submit(JobGroup([self.models.primary.engine], [job], self.batch_size), {})[0]

    # Coroutines. `progress` runs on the event loop, and cancelling the task cancels the job.

    async def agenerate(self, prompt: str | Request, **options: Unpack[CallOptions]) -> Result:
        """`generate`, as a coroutine."""
        return await self._await(lambda: self._generating([prompt], options), options)

    async def arefine(
        self, image: ImageSource, prompt: str | Request | None = None, **options: Unpack[RefineCallOptions]
    ) -> Result:
        """`refine`, as a coroutine."""
        return await self._await(lambda: self._refining(image, prompt, options), options)

    async def ainpaint(
        self, image: ImageSource, prompt: str | InpaintRequest, **options: Unpack[InpaintCallOptions]
    ) -> Result:
        """`inpaint`, as a coroutine."""
        return await self._await(lambda: self._inpainting(image, prompt, options), options)

    @property
    def fault(self) -> str | None:
        """Why no request can succeed any more (closed, a sticky CUDA error, a dead thread), or None."""
        return self._scheduler.fault

    def activity(self) -> Activity:
        """How many images are in the batch, and how many wait for a place."""
        return self._scheduler.activity()

    def warmup(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        *,
        tasks: Iterable[WarmTask] = WARM_TASKS,
        parts: Iterable[PartName] = ("body",),
    ) -> None:
        """Loads, builds and captures all that requests at each (width, height) need.

        From then on an engine that builds graphs refuses other sizes.
        """
        warm_up(self.models, lambda group: list(self._stream(group, {}, 1)), sizes, tasks, parts)

    def build_engines(self, sizes: Iterable[tuple[int, int]] = (), *, pose: bool = True) -> None:
        """Builds engines and tunes kernels for images of each (width, height); by default the model's own.

        That is for one request at a time, or for the `batch_size` given to `load`. The cache keeps both.
        """
        loaded, checked = self.models.primary, checked_sizes(sizes)
        if isinstance(loaded.engine, Engine):
            with explained_failures():
                rows = max(loaded.spec.batch_size or 1, Request.model_fields["candidates"].default)
                selection.build(loaded.engine, checked, rows)
        if pose and not loaded.model.inpaints:
            self.models.load_perception(["body"])

    def enable_tuning(self) -> None:
        """For a long job on a GPU: from now on, kernels with no stored choice are tuned at their first use.

        All requests wait meanwhile, so a server should call `warmup` instead.
        """
        self.models.enable_tuning()

    def close(self) -> None:
        """Fails the requests that are not done, and frees the models' memory."""
        self._stop()
        self.models.close()
        self._scheduler = Scheduler(self.models.perceiver, self.models.runtime.closing)
        gc.collect()
        with device_lock(self.device):
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generating(self, prompts: Iterable[Request | str], options: CallOptions) -> JobGroup:
        return jobs.generate(self.models, _requests(prompts, options), _judges(options), tensors_in(options))

    def _refining(
        self, image: ImageSource, prompt: str | Request | None, options: RefineCallOptions
    ) -> JobGroup:
        request = Request.of(prompt or "", _fields(options, "mask", *JUDGES))
        judges, mask, tensors = _judges(options), options.get("mask"), tensors_in(options)
        return jobs.refine(self.models, image, request, judges, mask, tensors, has_prompt=prompt is not None)

    def _inpainting(
        self,
        image: ImageSource,
        prompt: str | InpaintRequest,
        options: InpaintCallOptions,
        seeds: Iterable[int] | None = None,
    ) -> JobGroup:
        request = InpaintRequest.of(prompt, _fields(options, "mask", "object_mask"))
        mask, object_mask = options.get("mask"), options.get("object_mask")
        return jobs.inpaint(self.models, image, request, mask, object_mask, seeds, tensors_in(options))

    def _stream(
        self,
        group: JobGroup,
        options: Mapping[str, Any],
        batch_size: int | None = None,
        on_error: OnError | None = None,
    ) -> Generator[Any, None, None]:
        size = batch_size or group.batch_size
        progress, timeout = options.get("progress"), options.get("timeout")
        yield from self._scheduler.stream(group.engines, group.jobs, size, progress, timeout, on_error)

    def _wait(self, group: JobGroup, options: Mapping[str, Any]) -> Any:
        (result,) = self._stream(group, options)
        return result

    def _submit(self, group: JobGroup, options: Mapping[str, Any]) -> list[Future[Any]]:
        progress, timeout = options.get("progress"), options.get("timeout")
        return [
            self._scheduler.submit(group.engines[index], job, group.batch_size, progress, timeout, index)
            for index, job in enumerate(map(self._keeping_alive, group.jobs))
        ]

    async def _await(self, make: Callable[[], JobGroup], options: Mapping[str, Any]) -> Result:
        group = await asyncio.to_thread(make)  # it may decode a photo, or load a model
        if progress := options.get("progress"):
            on_the_loop = partial(asyncio.get_running_loop().call_soon_threadsafe, progress)
            options = {**options, "progress": on_the_loop}
        return await asyncio.wrap_future(self._submit(group, options)[0])

    def _keeping_alive(self, job: Job[T]) -> Job[T]:
        """Its frame holds the pipeline, which would close itself if the caller kept only the future."""
        return (yield from job)


def _requests(prompts: Iterable[Request | str], options: CallOptions) -> list[Request]:
    if isinstance(prompts, str):
        raise InputError("give a list of prompts or requests, or call generate for one prompt")
    fields = _fields(options, *JUDGES)
    return [Request.of(prompt, fields) for prompt in prompts]


def _judges(options: Mapping[str, Any]) -> Judges:
    return Judges(options.get("score"), options.get("critic"), load_regions(options.get("regions")))


def _fields(options: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """The options that belong to the request, and not to the call."""
    names = "progress", "timeout", *TENSOR_OPTIONS, *others
    return {name: value for name, value in options.items() if name not in names}
