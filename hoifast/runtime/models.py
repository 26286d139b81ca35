"""One checkpoint on its engine."""

import copy
import hashlib
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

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
from hoifast_engines.digests import file_digest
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
    """`assembly` makes it. `identity` has the fields of `Origin` that `spec` alone does not give."""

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
            **origin_fields(spec),
            **identity,
            engine=engine.name if isinstance(engine, Engine) else "diffusers",
            dtype=next(name for name, value in selection.DTYPES.items() if value == runtime.dtype),
        )
        self.default_size = model.native_size, model.native_size
        self.photo_sizes = working_sizes(model.native_size, model.factor)
        self.warmed: dict[Size, bool] = {}  # and whether for SAG too
        self._borrows = safety is None and spec.safety_checker and spec.makes_photos
        self._borrowed: list[SafetyCheck] = []  # a list, so that its variants share the checker
        log.info(
            "Running %s on the %s engine (%s, %s).", spec.name, origin.engine, engine.device, origin.dtype
        )

    def variant(self, model: Model, /, **origin: Any) -> Self:
        """With other LoRAs or another CLIP skip. It shares the warmed sizes and the safety checkers."""
        view = copy.copy(self)
        view.model, view.engine, view.origin = model, model.engine, self.origin.model_copy(update=origin)
        return view

    def photo_safety(self) -> SafetyCheck | None:
        """Work on people's photos is checked even where the checkpoint brings no checker."""
        if self._borrows and not self._borrowed:
            from hoifast.loading.safety import load_checker

            # Before the engine is taken, so that no one waits for it during a download.
            part = locate_default_checker(self.runtime.half)
            with explained_failures(), self.engine.exclusive():
                if not self._borrowed:
                    self._borrowed.append(load_checker(part, self.runtime.device, self.runtime.dtype))
        return self._borrowed[0] if self._borrowed else self.safety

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


def origin_fields(spec: ModelSpec) -> dict[str, Any]:
    """Those of `Origin` that need no checkpoint, with the hashes by which A1111 and Civitai know files."""
    return {
        "model": spec.name,
        "loras": tuple((lora.path.name, lora.scale) for lora in spec.loras),
        "lora_hashes": tuple(_tensors_digest(lora.path)[:12] for lora in spec.loras),
        "clip_skip": spec.clip_skip,
        "embeddings": tuple((file.stem, file_digest(file)[:12]) for file in spec.embeddings),
    }


def _tensors_digest(path: Path) -> str:
    """SHA-256 of a safetensors file after its header, so that edited metadata leaves it the same."""
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        return hashlib.file_digest(file, "sha256").hexdigest()
