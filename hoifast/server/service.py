"""A server's state: its pipeline, whether it takes work, and how much it has taken."""

from __future__ import annotations

import asyncio
import logging
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from PIL import Image

from hoifast.errors import HoifastError, InputError, Option
from hoifast.presets import PartName
from hoifast.request import TaskName
from hoifast.server.answers import Model, Phase
from hoifast.server.bodies import OPENAI_SIZES, Body
from hoifast.server.errors import Refusal
from hoifast.server.limits import Limits
from hoifast.server.monitoring import Metrics
from hoifast_engines.host import trim_heap

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline
    from hoifast.runtime.models import LoadedModel

log = logging.getLogger(__name__)

T = TypeVar("T")
TRIM_EVERY = 32  # images
OPENAI_MODELS = ("dall-e-", "gpt-image-", "chatgpt-image-")  # chat clients send these names by default


class Service:
    """It answers probes from the start, and takes work once it has been opened and is ready."""

    pipeline: Pipeline
    model: Model  # the checkpoint
    models: dict[str, Model]  # that and its LoRA sets, by id
    load_notes: frozenset[str]  # they are the operator's business, and may name the server's files

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.phase: Phase = "starting"  # whoever runs the server moves it on
        self.accepted = 0  # images whose answers have not been sent; only the event loop changes it
        self._pixels = 0  # of their photos and results
        self.metrics = Metrics()
        self.metrics.gauge("ready", "1 while work is taken.", lambda: self.state == "ready")
        self.metrics.gauge("images_accepted", "Images that count against max_queue.", lambda: self.accepted)
        self.finds_subjects = False  # for edits with no mask
        self._untrimmed = 0
        self._parts: set[PartName] = set()
        # Few, because each may hold several copies of a photo.
        self._threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "hoifast-pictures")

    @property
    def state(self) -> Phase | Literal["failed"]:
        return "failed" if self.phase in ("ready", "draining") and self.pipeline.fault else self.phase

    def open(
        self,
        pipeline: Pipeline,
        tasks: Iterable[TaskName],
        sizes: Iterable[tuple[int, int]],
        parts: Iterable[PartName],
    ) -> None:
        """Warms up, which may take minutes. No `tasks` means all of the pipeline's."""
        offered: list[Any] = list(dict.fromkeys(tuple(tasks) or pipeline.tasks))
        if unable := [task for task in offered if task not in pipeline.tasks]:
            raise InputError(f"{pipeline.name} cannot {unable[0]}: its tasks are {', '.join(pipeline.tasks)}")
        if pipeline.name in pipeline.lora_sets:
            raise InputError(f"the LoRA set {pipeline.name} has the model's own name: give it another")
        self.pipeline, self._parts = pipeline, {"body", *parts}
        self._sizes = list(dict.fromkeys([pipeline.models.primary.default_size, *sizes]))  # with `auto`
        pipeline.warmup(self._sizes, tasks=offered, parts=sorted(self._parts))
        self.finds_subjects = "inpaint" in offered and _can_detect(pipeline)
        self.model = Model(
            id=pipeline.name,
            tasks=offered,
            lora_sets=list(pipeline.lora_sets),
            native_size=pipeline.native_size,
            has_adapter=pipeline.has_adapter,
            engine=pipeline.engine,
            limits=self.limits,
        )
        on_sets = [task for task in offered if self._loaded(task) is pipeline.models.primary]
        self.models = {pipeline.name: self.model} | {
            name: self.model.model_copy(update={"id": name, "tasks": on_sets, "lora_sets": []})
            for name in pipeline.lora_sets
        }
        gauge, activity = self.metrics.gauge, pipeline.activity
        gauge("images_running", "Images in the batch.", lambda: activity().running)
        gauge("images_waiting", "Images that wait for a place in it.", lambda: activity().waiting)
        if pipeline.device.type == "cuda":
            from torch.cuda import memory_reserved

            gauge("gpu_memory_bytes", "What PyTorch has reserved.", lambda: memory_reserved(pipeline.device))
        self.load_notes = frozenset(note for task in offered for note in self._loaded(task).notes)
        for note in self.load_notes:
            log.warning("%s", note)

    def check_alive(self) -> None:
        if self.state == "failed":
            raise Refusal("failed", "the server has failed and must be restarted: its log has the cause")

    def check_ready(self) -> None:
        self.check_alive()
        if self.phase != "ready":
            raise Refusal(self.phase, f"the server is {self.phase}")

    def model_named(self, name: str | None) -> Model:
        if name in self.models or not name or name == "hoifast" or name.startswith(OPENAI_MODELS):
            return self.models.get(name or "", self.model)
        message = f"this server has no model {name!r:.60}: ask for {_either(self.models)}, or leave model out"
        raise Refusal("model_not_found", message, param="model")

    def check_task(self, task: TaskName) -> None:
        if task not in self.model.tasks:
            raise Refusal("task_not_served", f"this server was started without the task {task!r}")

    def requests_of(self, body: Body) -> list[Any]:
        """One for each image, if they are within what this server offers."""
        request, loaded = self._with_lora_set(body.request(body.sent), body.model), self._loaded(body.task)
        if body.task != "inpaint" and (cold := sorted({*request.guidance.parts} - self._parts)):
            message = f"this server was started without the pose model for {cold[0]}"
            raise InputError(message, field="guidance.parts")
        if body.task == "generate":
            size = body.dimensions or loaded.default_size
            if body.size in OPENAI_SIZES and size not in self._sizes:
                size = _near_native(size, loaded)
            request = request.replace(width=size[0], height=size[1])
        is_marked = bool(getattr(body, "mask", None) or request.boxes)
        self.limits.check(self.completed(body.task, request), body.n, loaded.model, is_marked=is_marked)
        return [request.replace(seed=request.seed + k) for k in range(body.n)]

    def _with_lora_set(self, request: Any, model: str | None) -> Any:
        """An unknown set is refused here, because the library would tell why one is missing."""
        if (named := self.model_named(model)) is not self.model:
            if request.lora_set not in (None, named.id):
                raise InputError(Option("lora_set"), " and ", Option("model"), " name different sets")
            return request.replace(lora_set=named.id)
        if (name := request.lora_set) not in (None, *named.lora_sets):
            known = f"ask for {_either(named.lora_sets)}" if named.lora_sets else "leave lora_set out"
            raise InputError(f"this server has no LoRA set {name!r:.60}: {known}", field="lora_set")
        return request

    def completed(self, task: TaskName, request: Any) -> Any:
        """With the model's own defaults, such as a distilled one's few steps, once that model is served."""
        is_served = self.state in ("ready", "draining") and task in self.model.tasks
        return self._loaded(task).model.completed(request) if is_served else request.resolved()

    def _loaded(self, task: TaskName) -> LoadedModel:
        return self.pipeline.models.for_task("inpaint" if task == "inpaint" else "generate")

    def take(self, images: int, pixels: int) -> None:
        if self.accepted + images > self.limits.max_queue:
            raise Refusal("queue_full", f"the queue of {self.limits.max_queue} images is full: try again")
        if self._pixels + pixels > self.limits.max_queue_pixels:
            raise Refusal("queue_full", "the queue has no room for a photo of this size: try again")
        self.accepted += images
        self._pixels += pixels

    def release(self, images: int, pixels: int) -> None:
        self.accepted -= images
        self._pixels -= pixels
        self._untrimmed += images
        if self._untrimmed >= TRIM_EVERY:
            self._untrimmed = 0
            self._threads.submit(trim_heap)

    async def off_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _either(names: Iterable[str]) -> str:
    return " or ".join(map(repr, names))


def _near_native(size: tuple[int, int], loaded: LoadedModel) -> tuple[int, int]:
    """Of about the model's own area. At twice the side that it was trained on, it would double people."""
    native, aspect = loaded.model.native_size, size[0] / size[1]
    unit = max(8, native // 128 * 8)
    width, height = (unit * round(native * math.sqrt(each) / unit) for each in (aspect, 1 / aspect))
    try:
        loaded.check_warmed((width, height))
    except InputError:
        return min(loaded.photo_sizes, key=lambda each: abs(math.log(each[0] / each[1] / aspect)))
    return width, height


def _can_detect(pipeline: Pipeline) -> bool:
    """Edits with a mask need no detector, so a server for edits starts even if none can be downloaded."""
    try:
        pipeline.analyze(Image.new("RGB", (pipeline.native_size, pipeline.native_size)))
    except InputError:  # a file that the operator named
        raise
    except HoifastError as error:
        log.warning("An edit with an object will need a mask, since people cannot be detected: %s", error)
        return False
    return True
