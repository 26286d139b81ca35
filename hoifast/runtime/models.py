"""One checkpoint on its engine."""

from __future__ import annotations

import logging
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from hoifast.errors import InputError
from hoifast.imaging.crop import Size, working_sizes
from hoifast.imaging.origin import Origin
from hoifast.loading.source import Source, locate_default_checker
from hoifast.loading.spec import ModelSpec
from hoifast.methods.state import SafetyCheck
from hoifast.presets import ResampleCalibration
from hoifast.request import Request
from hoifast.runtime.failures import explained_failures
from hoifast.runtime.origins import identity
from hoifast.sampling.model import Model
from hoifast_engines import selection
from hoifast_engines.digests import Weights
from hoifast_engines.engine import Networks
from hoifast_engines.graph_spec import BATCH_LATENT_PIXELS

if TYPE_CHECKING:
    from hoifast.loading.adapter import Adapter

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
    def __init__(
        self, spec: ModelSpec, source: Source, runtime: Runtime, adapter: Adapter | None = None
    ) -> None:
        from hoifast.loading.checkpoint import load_checkpoint  # seconds of imports, so after every refusal
        from hoifast.loading.safety import load_safety_checker
        from hoifast.loading.text import TextEncoder

        device, dtype = runtime.device, runtime.dtype
        label, loras = str(spec.name), spec.loras
        merged = [*loras, *([adapter.lora] if adapter and adapter.lora else [])]
        parts = [(source.files, 1.0), *((lora.files, lora.scale) for lora in merged)]
        names = [label, *(f"{lora.path.name}:{lora.scale:g}" for lora in loras)]
        if adapter is not None:
            parts.append(((adapter.controlnet.config, *adapter.controlnet.weights), 1.0))
            names.append(adapter.path.name)
        weights = Weights(" + ".join(names), parts)

        self.notes: list[str] = []
        with explained_failures():
            backend = selection.choose_backend(spec.engine, device, dtype)
            backend.closing = runtime.closing
            checkpoint = load_checkpoint(source, loras, adapter, embeddings=spec.embeddings, dtype=dtype)
            tokens = checkpoint.tokenizer.model_max_length
            networks = Networks(
                checkpoint.unet, checkpoint.vae, device, dtype, weights, checkpoint.controlnet, tokens
            )
            engine = selection.prepare(networks, backend, named=spec.engine != "auto", warn=self.notes.append)
            with engine.exclusive():
                text = TextEncoder(checkpoint, spec.clip_skip).to(device, dtype)
                self.safety: SafetyCheck | None = load_safety_checker(source, device, dtype)
        calibration = ResampleCalibration.inside(source.configs)
        self.engine, self.model = engine, Model(engine, text, checkpoint.scheduler_config, calibration)
        self.spec, self.source, self.runtime = spec, source, runtime
        self.origin = Origin(
            **identity(spec, source),
            adapter=adapter.path.name if adapter else None,
            adapter_lora=adapter.lora.scale if adapter and adapter.lora else None,
            engine=engine.name,
            dtype=next(name for name, value in selection.DTYPES.items() if value == dtype),
        )
        width, height = checkpoint.latent_size or (checkpoint.unet.config.sample_size,) * 2
        self.default_size = width * networks.factor, height * networks.factor
        self.photo_sizes = working_sizes(networks.native_size, networks.factor)
        self.warmed: dict[Size, bool] = {}  # and whether for SAG too
        self._borrows = spec.safety_checker and spec.makes_photos
        self._borrowed: SafetyCheck | None = None
        log.info("Running %s on the %s engine (%s, %s).", label, engine.name, device, self.origin.dtype)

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
        networks, chosen = self.engine.networks, self.spec.batch_size
        width, height = size or (networks.native_size,) * 2
        if chosen is None:
            return max(1, min(16, BATCH_LATENT_PIXELS * networks.factor**2 // (width * height)))
        return max(1, min(chosen, chosen * networks.native_size**2 // (width * height)))
