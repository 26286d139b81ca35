"""The entry point for programs: load a model once, then ask it for images."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import torch
from PIL import Image

from hoifast_engines import selection
from hoifast_engines.digests import Weights
from hoifast_engines.engine import Networks
from hoifast_engines.errors import EngineError, UnsupportedArchitecture
from hoifast_engines.usage import BATCH_CELLS

from .batching import Batch, Progress
from .errors import HoifastError, InputError
from .images import read_image
from .loading.source import DEFAULT_MODEL, MINI, Lora, Source, locate
from .perception.instances import Detector
from .perception.perceiver import Perceiver
from .png import Origin
from .request import DtypeName, EngineName, Request
from .result import Result
from .sampling.iir import Refinement, SafetyCheck, Score
from .sampling.model import Model
from .sampling.tasks import Task

if TYPE_CHECKING:
    from .perception.pose import PoseModel

log = logging.getLogger(__name__)
OnProgress = Callable[[Progress], None]


class Pipeline:
    """Make one with `load`. It keeps nothing of a request, and threads may share it."""

    def __init__(
        self,
        model: Model,
        perceiver: Perceiver,
        source: Source,
        origin: Origin,
        *,
        safety_checker: bool,
        notes: Sequence[str] = (),
    ) -> None:
        from .loading.safety import load_safety_checker

        self._model, self._perceiver, self._source, self._origin = model, perceiver, source, origin
        self._checks_safety, self._notes = safety_checker, tuple(notes)
        with model.engine.turn():
            self._safety = load_safety_checker(source, self.device, model.engine.networks.dtype)

    @classmethod
    def load(
        cls,
        model: str | Path = DEFAULT_MODEL,
        *,
        engine: EngineName = "auto",
        device: str | torch.device = "auto",
        dtype: DtypeName = "auto",
        loras: Iterable[Lora | str | Path] = (),
        model_config: str | Path | None = None,
        safety_checker: bool = True,
        detector: Detector | str | Path | None = None,
        pose_model: PoseModel | str | Path | None = None,
        hand_model: PoseModel | str | Path | None = None,
        animal_model: PoseModel | str | Path | None = None,
    ) -> Self:
        """`model` is a hub name, a diffusers folder, a `.safetensors` file or "mini".

        A LoRA is a `Lora` or "PATH[:SCALE]". The detector and the pose models load when first needed.
        """
        for name, value, allowed in ("engine", engine, EngineName), ("dtype", dtype, DtypeName):
            if value not in get_args(allowed):
                raise InputError(f"{name} should be one of {', '.join(get_args(allowed))}, not {value!r}")
        loras = [loras] if isinstance(loras, Lora | str | Path) else loras
        adapters = [lora if isinstance(lora, Lora) else Lora.parse(str(lora)) for lora in loras]
        if model == "mini":
            detector, pose_model = detector or MINI / "segmenter.onnx", pose_model or MINI / "pose.onnx"
        target = find_device(device, engine)
        precision = selection.choose_dtype(dtype, target)
        perceiver = Perceiver(target, detector, pose_model, hand_model, animal_model)

        notes: list[str] = []
        with _explained_failures():
            backend = selection.choose_backend(engine, target, precision)
            source = locate(model, safety_checker=safety_checker, config=model_config)
            if source.inpainting:
                raise InputError(f"{model} is an inpainting checkpoint: give a text-to-image one")

            from .loading.checkpoint import load_checkpoint  # seconds of imports, so after every refusal
            from .loading.text import TextEncoder

            label = source.path.name if model != "mini" and Path(model).expanduser().exists() else str(model)
            weights = Weights(
                " + ".join([label, *(f"{lora.path.name}:{lora.scale:g}" for lora in adapters)]),
                [(source.files, 1), *((lora.files, lora.scale) for lora in adapters)],
            )
            checkpoint = load_checkpoint(source, adapters)
            networks = Networks(checkpoint.unet, checkpoint.vae, target, precision, weights)
            prepared = selection.prepare(networks, backend, named=engine != "auto", warn=notes.append)
            perceiver.adopt = prepared.backend.adopt
            with prepared.turn():
                text = TextEncoder(checkpoint.tokenizer, checkpoint.text_encoder, target, precision)
            origin = Origin(
                model=label,
                loras=tuple((lora.path.name, lora.scale) for lora in adapters),
                engine=prepared.name,
                dtype=next(name for name, value in selection.DTYPES.items() if value == precision),
            )
            log.info(
                "Running %s on the %s engine (%s, %s).", origin.model, origin.engine, target, origin.dtype
            )
            loaded = Model(prepared, text, checkpoint.scheduler_config)
            return cls(
                loaded,
                perceiver,
                source,
                origin,
                safety_checker=safety_checker and model != "mini",
                notes=notes,
            )

    @property
    def engine(self) -> str:
        return self._origin.engine

    @property
    def device(self) -> torch.device:
        return self._model.engine.device

    def build_engines(self, sizes: Iterable[tuple[int, int]] = (), *, pose: bool = True) -> None:
        """Builds now what first use would, for images of each (width, height); by default the model's own."""
        checked = [self._sized(Request("", width=width, height=height))[1] for width, height in sizes]
        with _explained_failures():
            selection.build(self._model.engine, checked)
            if pose:
                with self._model.engine.turn():
                    self._perceiver.load()

    def generate(
        self,
        prompt: str | Request,
        *,
        score: Score | None = None,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Result:
        """One image. `options` are the fields of `Request`; `score(image, scene)` replaces the pose score."""
        return self.generate_many([_request(prompt, options)], score=score, progress=progress)[0]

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
    ) -> Iterator[Result]:
        """Yields each request's result in order, sampling `batch_size` images at a time."""
        if isinstance(requests, str):
            raise InputError("give a list of prompts or requests, or call generate for one prompt")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size should be at least 1, not {batch_size}")
        sized = [self._sized(_request(request, {})) for request in requests]
        pixels = max((width * height for _, (width, height) in sized), default=1)
        fitting = max(1, min(16, BATCH_CELLS * self._model.engine.networks.factor**2 // pixels))
        jobs = (self._job(request, size, self._safety, score) for request, size in sized)
        return self._run(jobs, [request for request, _ in sized], batch_size or fitting, progress)

    def refine(
        self,
        image: str | Path | Image.Image,
        prompt: str | Request,
        *,
        score: Score | None = None,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Result:
        """Improves a picture of any size. Away from the guided regions it keeps its own pixels."""
        request, photo = _request(prompt, options).for_refining(), read_image(image)
        job = self._job(request, photo, self._photo_safety, score)
        (result,) = self._run([job], [request], 1, progress)
        return result

    @cached_property
    def _photo_safety(self) -> SafetyCheck | None:
        """Work on people's photos is checked even where the checkpoint brings no checker."""
        if self._safety is not None or not self._checks_safety:
            return self._safety
        from .loading.safety import borrow_safety_checker

        with self._model.engine.turn():
            return borrow_safety_checker(self.device, self._model.engine.networks.dtype)

    def _sized(self, request: Request) -> tuple[Request, tuple[int, int]]:
        native = self._model.engine.networks.native_size
        width, height = request.width or native, request.height or native
        return request.replace(width=width, height=height), (width, height)

    def _run(
        self,
        jobs: Iterable[Generator[Task, Any, Result]],
        requests: list[Request],
        size: int,
        progress: OnProgress | None,
    ) -> Iterator[Result]:
        with _explained_failures():
            # A detector that cannot be had should fail before the sampling, not after it.
            if parts := {part for request in requests if request.rounds for part in request.guidance.parts}:
                with self._model.engine.turn():
                    self._perceiver.load(parts)
            yield from Batch[Result](self._model.engine, self._perceiver, progress).run(jobs, size)

    def _job(
        self,
        request: Request,
        start: tuple[int, int] | Image.Image,
        safety: SafetyCheck | None,
        score: Score | None,
    ) -> Generator[Task, Any, Result]:
        """Generates at a size, or refines a photo."""
        began, work = time.perf_counter(), Refinement(self._model, request, safety, score)
        for name, text in ("prompt", request.prompt), ("negative prompt", request.negative_prompt):
            if cut := self._model.text.cut(text):
                work.notes.append(f"The {name} is too long for the text encoder. This was cut: {cut}")
        if isinstance(start, Image.Image):
            origin = self._origin.model_copy(update={"task": "refine"})
            yield from work.refine(start)
        else:
            origin = self._origin
            yield from work.generate(*start)
        timings = {**work.timings, "total": time.perf_counter() - began}
        return Result(
            request, tuple(work.rounds), origin, self._source.path, timings, (*self._notes, *work.notes)
        )


def find_device(name: str | torch.device, engine: str = "auto") -> torch.device:
    try:
        return selection.choose_device("cpu" if (engine, name) == ("onnx", "auto") else name)
    except ValueError as error:
        raise InputError(str(error)) from None


def _request(prompt: str | Request, options: dict[str, Any]) -> Request:
    return prompt.replace(**options) if isinstance(prompt, Request) else Request(prompt, **options)


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except UnsupportedArchitecture as error:
        raise InputError(str(error)) from error
    except EngineError as error:
        raise HoifastError(str(error)) from error
    except torch.OutOfMemoryError as error:
        raise HoifastError("the GPU is out of memory: use a smaller --batch-size or --size") from error
