"""One checkpoint on its engine."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hoifast.errors import InputError
from hoifast.imaging.crop import Size, working_sizes
from hoifast.imaging.origin import Origin
from hoifast.loading.source import locate_default_checker
from hoifast.loading.spec import ModelSpec
from hoifast.methods.job_state import SafetyCheck
from hoifast.request import Request
from hoifast.runtime.failures import explained_failures
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast_engines import selection
from hoifast_engines.device import DeviceStream
from hoifast_engines.engine import Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    """What a pipeline's checkpoints have in common."""

    device: torch.device
    dtype: torch.dtype
    closing: threading.Event = field(default_factory=threading.Event)

    @property
    def half(self) -> bool:
        """Whether fp16 files lose nothing."""
        return self.dtype == torch.float16


class LoadedModel:
    """`assembly` makes it. `identity` has the fields of `Origin` that tell its weights apart."""

    def __init__(
        self,
        spec: ModelSpec,
        runtime: Runtime,
        engine: DeviceStream,
        model: Model | PipelineModel,
        identity: Mapping[str, Any],
        path: Path | None,
        safety: SafetyCheck | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.spec, self.runtime, self.engine, self.model = spec, runtime, engine, model
        self.path, self.safety, self.notes = path, safety, notes
        self.origin = origin = Origin(
            **identity,
            engine=engine.name if isinstance(engine, Engine) else "diffusers",
            dtype=next(name for name, value in selection.DTYPES.items() if value == runtime.dtype),
        )
        self.default_size = model.native_size, model.native_size
        self.photo_sizes = working_sizes(model.native_size, model.factor)
        self.warmed: dict[Size, bool] = {}  # and whether for SAG too
        self._borrows = spec.safety_checker and spec.makes_photos
        self._borrowed: SafetyCheck | None = None
        log.info(
            "Running %s on the %s engine (%s, %s).", spec.name, origin.engine, engine.device, origin.dtype
        )

    def photo_safety(self) -> SafetyCheck | None:
        """Work on people's photos is checked even where the checkpoint brings no checker."""
        if self._borrows and self.safety is None and self._borrowed is None:
            from hoifast.loading.safety import load_checker

            # Before the engine is taken, so that no one waits for it during a download.
            part = locate_default_checker(self.runtime.half)
            with explained_failures(), self.engine.exclusive():
                self._borrowed = self._borrowed or load_checker(part, self.runtime.device, self.runtime.dtype)
        return self.safety or self._borrowed

    def resolve_size(self, request: Request) -> tuple[Request, Size]:
        size = width, height = request.width or self.default_size[0], request.height or self.default_size[1]
        self.check_warmed(size, sag=request.method == "sag")
        return request.replace(width=width, height=height), size

    def check_warmed(self, size: Size, *, sag: bool = False) -> None:
        """After a warm-up, no request may start a build, which would hold up all others for minutes."""
        if not isinstance(self.engine, Engine):
            return
        backend = self.engine.backend
        if not (self.warmed and backend.compiles) or backend.has_fallback:
            return
        cold = f"the {self.engine.name} engine was not warmed for"
        if size not in self.warmed:
            raise InputError(
                f"{cold} {size[0]}x{size[1]}: use {', '.join(f'{w}x{h}' for w, h in self.warmed)}"
            )
        if sag and not self.warmed[size]:
            raise InputError(f"{cold} SAG: use another method")

    def max_batch_size(self, size: Size | None = None) -> int:
        """How many images of `size`, by default the model's own, make a batch."""
        if isinstance(self.model, PipelineModel):
            return 1
        model, chosen = self.model, self.spec.batch_size
        width, height = size or (model.native_size,) * 2
        if chosen is None:
            return self.engine.batch_rows(width * height // model.factor**2)
        return max(1, min(chosen, chosen * model.native_size**2 // (width * height)))
