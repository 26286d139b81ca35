"""A pipeline's models: the checkpoint that was named, and the others, which load when first needed."""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from hoifast.errors import InputError, Option, PipelineClosed
from hoifast.loading.source import ModelTask, place_of
from hoifast.loading.spec import ModelSpec
from hoifast.perception.perceiver import Perceiver
from hoifast.presets import PartName
from hoifast.request import TaskName
from hoifast.runtime import assembly
from hoifast.runtime.failures import explained_failures
from hoifast.runtime.lora_sets import LoraSets
from hoifast.runtime.models import LoadedModel, Runtime
from hoifast_engines import selection
from hoifast_engines.backends.compiled import CompiledBackend
from hoifast_engines.engine import Engine


class ModelRegistry:
    def __init__(self, given: ModelSpec, pipeline: Any = None) -> None:
        """`pipeline` is a loaded diffusers pipeline, which takes the place of the spec's model."""
        self.spec = spec = given.resolved()
        device = find_device(spec.device, spec.engine)
        self.runtime = runtime = Runtime(device, selection.choose_dtype(spec.dtype, device))
        pose_models = spec.pose_model, spec.hand_model, spec.animal_model
        fast = device.type == "cuda" and runtime.dtype != torch.float32
        self.perceiver = Perceiver(device, spec.detector, *pose_models, fast=fast)
        self._tunes = False
        self._parts: set[PartName] = set()  # whose pose models are loaded
        self._loading = threading.Lock()
        with explained_failures():
            backend = selection.choose_backend(spec.engine, device, runtime.dtype)  # before any download
            if spec.inpaint_model is not None:
                place_of(spec.inpaint_model)  # it loads later, but a mistyped path is refused now
            self.adapter = spec.open_adapter()
            self.lora_sets = sets = LoraSets(spec)
            if pipeline is not None:
                primary = assembly.from_pipeline(pipeline, spec, runtime)
            elif isinstance(backend, CompiledBackend):
                primary = assembly.from_files(spec, runtime, self.adapter)
                sets.load_apart(primary, lambda merged: assembly.from_files(merged, runtime, self.adapter))
            else:
                primary = assembly.from_files(spec, runtime, self.adapter, sets.read)
                sets.share(primary)

        inpaints = primary.model.inpaints
        if inpaints and given.inpaint_model is not None:
            raise InputError(
                f"{spec.name} is an inpainting checkpoint itself: leave the second one out",
                field="inpaint_model",
            )
        self.tasks: tuple[TaskName, ...] = ("inpaint",) if inpaints else ("generate", "refine", "inpaint")
        self._loaded: dict[ModelTask, LoadedModel] = {"inpaint" if inpaints else "generate": primary}
        if isinstance(primary.engine, Engine):
            self.perceiver.adopt = primary.engine.backend.adopt
            self.perceiver.convert = primary.engine.backend.convert

    @property
    def primary(self) -> LoadedModel:
        """The checkpoint that was named as the model."""
        for loaded in list(self._loaded.values()):
            return loaded
        raise PipelineClosed

    def for_task(self, task: ModelTask, lora_set: str | None = None) -> LoadedModel:
        """The primary model inpaints too, unless a second one was named or an adapter needs one."""
        primary = self.primary
        if task == "generate" and primary.model.inpaints:
            raise InputError(f"{primary.origin.model} is an inpainting checkpoint: give a text-to-image one")
        if task == "generate" or primary.model.inpaints or self.spec.inpaint_model is None:
            return primary if lora_set is None else self.lora_sets.choose(lora_set)
        if lora_set is not None:
            cause = f" is for {self.spec.name}, and edits run on another checkpoint: leave it out"
            raise InputError(Option("lora_set"), cause)
        with self._loading:
            if not self._loaded:
                raise PipelineClosed
            if task not in self._loaded:
                with explained_failures():
                    spec = self.spec.for_inpainting()
                    self._loaded[task] = assembly.from_files(spec, self.runtime, self.adapter)
                if self._tunes:
                    _enable_tuning(self._loaded[task])
            return self._loaded[task]

    def enable_tuning(self) -> None:
        with self._loading:
            self._tunes = True
            for loaded in self._loaded.values():
                _enable_tuning(loaded)

    def load_perception(self, parts: Iterable[PartName]) -> None:
        """A detector that cannot be had should fail before the sampling, not after it."""
        if missing := set(parts) - self._parts:
            with explained_failures():  # exclusively, since loading onto a GPU can break a graph's capture
                self.perceiver.load(missing, self.primary.engine.exclusive)
            self._parts |= missing

    def close(self) -> None:
        with self._loading:
            self._loaded, self.perceiver = {}, Perceiver(self.runtime.device)
            self.lora_sets.loaded.clear()


def _enable_tuning(loaded: LoadedModel) -> None:
    if isinstance(loaded.engine, Engine) and (tuner := loaded.engine.backend.tuner):
        with loaded.engine.exclusive():
            tuner.enabled = True


def find_device(name: str | torch.device, engine: str = "auto") -> torch.device:
    try:
        return selection.choose_device("cpu" if name == "auto" and engine in selection.CPU_ENGINES else name)
    except ValueError as error:
        raise InputError(str(error), field="device") from None
