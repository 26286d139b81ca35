"""A pipeline's checkpoints. What a caller asks of them is checked and made into jobs in its own thread."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoifast.errors import InputError
from hoifast.imaging.edit import Edit
from hoifast.imaging.reading import ImageSource, read_image
from hoifast.loading.adapter import choose_adapter
from hoifast.loading.files import read_json
from hoifast.loading.source import DEFAULT_MODELS, Lora, ModelTask, Source, locate, place_of
from hoifast.methods.gecho import Canvas, Inpainting
from hoifast.methods.iir import Drafts, Refinement, Score
from hoifast.methods.job import Job
from hoifast.perception.perceiver import Perceiver
from hoifast.request import InpaintRequest, Request
from hoifast.result import Result
from hoifast.runtime.failures import explained_failures
from hoifast.runtime.models import LoadedModel, Runtime
from hoifast.runtime.scheduler import closed
from hoifast_engines.engine import Engine


@dataclass(frozen=True)
class JobGroup:
    engine: Engine
    jobs: Iterable[Job[Any]]
    size: int  # how many such jobs make a batch
    count: int = 1


class ModelRegistry:
    def __init__(
        self,
        runtime: Runtime,
        perceiver: Perceiver,
        model: str | Path | None,
        task: ModelTask | None,
        config: str | Path | None,
        loras: Sequence[Lora],
        inpaint_model: str | Path | None,
        adapter: str | Path | None,
        adapter_lora: float,
    ) -> None:
        self.runtime, self.perceiver, self._loading = runtime, perceiver, threading.Lock()
        self._inpaint_model = inpaint_model or ("mini" if model == "mini" else DEFAULT_MODELS["inpaint"])
        place_of(self._inpaint_model)  # it loads later, but a mistyped path is refused now
        self.adapter = choose_adapter(adapter, self._inpaint_model, adapter_lora)
        name = DEFAULT_MODELS[task or "generate"] if model is None else model
        source = locate(name, task=task, safety_checker=runtime.safety_checker, config=config)
        if source.inpainting and inpaint_model is not None:
            raise InputError(f"{name} is an inpainting checkpoint itself: leave the second one out")
        self.tasks = ("inpaint",) if source.inpainting else ("generate", "refine", "inpaint")
        first = self._load(name, source, loras)
        self._loaded: dict[ModelTask, LoadedModel] = {"inpaint" if source.inpainting else "generate": first}
        perceiver.adopt = first.engine.backend.adopt

    def first(self) -> LoadedModel:
        """The checkpoint that was named as the model."""
        for loaded in list(self._loaded.values()):
            return loaded
        raise closed()

    def loaded(self, task: ModelTask) -> LoadedModel:
        first = self.first()
        if task == "generate" and first.source.inpainting:
            raise InputError(f"{first.origin.model} is an inpainting checkpoint: give a text-to-image one")
        if task == "generate":
            return first
        with self._loading:
            if task not in self._loaded:
                self.first()
                source = locate(self._inpaint_model, task=task, safety_checker=self.runtime.safety_checker)
                self._loaded[task] = self._load(self._inpaint_model, source, ())
            return self._loaded[task]

    def generate(self, prompt: str | Request, *, score: Score | None = None, **options: Any) -> JobGroup:
        return self.generate_all([Request.of(prompt, options)], score)

    def generate_all(
        self, prompts: Iterable[Request | str], score: Score | None = None, drafts: Drafts | None = None
    ) -> JobGroup:
        if isinstance(prompts, str):
            raise InputError("give a list of prompts or requests, or call generate for one prompt")
        requests = [Request.of(prompt, {}) for prompt in prompts]
        loaded = self.loaded("generate")
        sized = [loaded.resolve_size(request) for request in requests]
        self._load_perception(loaded, requests)

        def job(request: Request, width: int, height: int) -> Job[Result]:
            state = Refinement(loaded.model, request, loaded.safety, score)
            return (yield from loaded.job("generate", state, state.generate(width, height, drafts)))

        size = min((loaded.max_batch_size(size) for _, size in sized), default=1)
        return JobGroup(loaded.engine, (job(request, *size) for request, size in sized), size, len(sized))

    def variants(self, requests: Sequence[Request], *, score: Score | None = None) -> JobGroup:
        group = self.generate_all(requests, score, drafts={})

        def in_turn() -> Job[list[Result]]:
            results = []
            for job in group.jobs:
                results.append((yield from job))
            return results

        return JobGroup(group.engine, [in_turn()], group.size)

    def refine(
        self, image: ImageSource, prompt: str | Request, *, score: Score | None = None, **options: Any
    ) -> JobGroup:
        request, photo = Request.of(prompt, options).for_refining(), read_image(image)
        loaded = self.loaded("generate")
        loaded.check_warmed(loaded.photo_sizes[0])
        state = Refinement(loaded.model, request, loaded.photo_safety(), score)
        self._load_perception(loaded, [request])
        job = loaded.job("refine", state, state.refine(photo, loaded.photo_sizes))
        return JobGroup(loaded.engine, [job], loaded.max_batch_size())

    def inpaint(
        self,
        image: ImageSource,
        prompt: str | InpaintRequest,
        seeds: Iterable[int] | None = None,
        /,
        *,
        mask: ImageSource | None = None,
        object_mask: ImageSource | None = None,
        **options: Any,
    ) -> JobGroup:
        """A job for each of `seeds`, or for the request's own. They share one copy of the photo."""
        request = InpaintRequest.of(prompt, options)
        edit = Edit.of(image, request, mask, object_mask, has_adapter=self.adapter is not None)
        requests = [edit.request] if seeds is None else [edit.request.replace(seed=seed) for seed in seeds]
        loaded = self.loaded("inpaint")
        canvas, safety = Canvas(loaded.model, edit, loaded.photo_sizes), loaded.photo_safety()

        def job(request: InpaintRequest) -> Job[Result]:
            state = Inpainting(loaded.model, request, safety)
            return (yield from loaded.job("inpaint", state, state.paint(canvas)))

        return JobGroup(loaded.engine, map(job, requests), loaded.max_batch_size(), len(requests))

    def close(self) -> None:
        with self._loading:
            self._loaded, self.perceiver = {}, Perceiver(self.runtime.device)

    def _load(self, name: str | Path, source: Source, loras: Sequence[Lora]) -> LoadedModel:
        adapter = self.adapter if source.inpainting else None
        if adapter is not None:
            adapter.check_fits(read_json(source.unet.config) | {"in_channels": 9})
        return LoadedModel(name, source, self.runtime, loras, adapter)

    def _load_perception(self, loaded: LoadedModel, requests: Iterable[Request]) -> None:
        """A detector that cannot be had should fail before the sampling, not after it."""
        parts = {part for request in requests if request.rounds for part in request.guidance.parts}
        if not parts <= loaded.parts:
            with explained_failures():  # in turn, since loading onto a GPU can break a graph's capture
                self.perceiver.load(parts, loaded.engine.exclusive)
            loaded.parts |= parts
