"""A loaded checkpoint as the methods see it: from prompts to plans, and between pictures and latents."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hoifast.errors import NotFinite
from hoifast.presets import ResampleCalibration
from hoifast.request import SamplerName, Sampling
from hoifast.sampling.schedule import Schedule, make_schedule
from hoifast.sampling.state import SamplingPlan
from hoifast_engines.engine import Engine

if TYPE_CHECKING:
    from hoifast.loading.text import TextEncoder


def _timed_schedule(
    engine: Engine, config: Mapping[str, Any], sampler: SamplerName, steps: int
) -> tuple[Schedule, Tensor]:
    schedule = make_schedule(config, sampler, steps)
    return schedule, engine.conditioning.time(torch.from_numpy(schedule.timesteps).float())


def _prompt(engine: Engine, text: TextEncoder, prompt: str) -> tuple[Tensor, Tensor]:
    embedding = text.encode([prompt])[0]
    return embedding, engine.conditioning.text(embedding)


class Model:
    """Use it inside the engine's `exclusive()`."""

    def __init__(
        self,
        engine: Engine,
        text: TextEncoder,
        scheduler_config: Mapping[str, Any],
        calibration: ResampleCalibration,
    ) -> None:
        self.engine, self.text, self.calibration = engine, text, calibration
        # Neither cache refers back to the model, so dropping a pipeline frees its memory at once.
        self.schedule = lru_cache(8)(partial(_timed_schedule, engine, scheduler_config))
        self.prompt = lru_cache(8)(partial(_prompt, engine, text))  # (embedding, keys and values)

    def plan(self, request: Sampling, start: Tensor, step_noise: Tensor | None = None) -> SamplingPlan:
        schedule, times = self.schedule(request.sampler, request.steps)
        contexts = torch.stack([self.prompt(text)[1] for text in (request.negative_prompt, request.prompt)])
        return SamplingPlan(
            schedule, times, [contexts] * len(times), request.guidance_scale, start, step_noise
        )

    def plan_from_noise(
        self, request: Sampling, width: int, height: int, *, between: int = 0
    ) -> tuple[SamplingPlan, Tensor]:
        """Noise is drawn on the CPU, in diffusers' layout and order, so a seed means the same everywhere.

        With the run come `between` more draws, which were made after its start and before its steps' noise.
        """
        networks, generator = self.engine.networks, torch.Generator().manual_seed(request.seed)
        schedule, times = self.schedule(request.sampler, request.steps)
        shape = networks.latent_channels, height // networks.factor, width // networks.factor
        draws = [
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            for _ in range(1 + between + schedule.ancestral * len(times))
        ]
        noise = torch.stack(draws).to(self.engine.device).permute(0, 2, 3, 1).contiguous()
        step_noise = noise[1 + between :] if schedule.ancestral else None
        return self.plan(request, schedule.start_scale * noise[0], step_noise), noise[1 : 1 + between]

    def plan_from_latent(
        self, request: Sampling, latent: Tensor, editable: Tensor, strength: float
    ) -> SamplingPlan:
        """Repaints the `editable` [h, w, 1] latent pixels, as diffusers inpaints with a 4-channel U-Net.

        It takes the last `strength` of the request's steps, and holds the rest to the noised `latent`.
        """
        factor, steps = self.engine.networks.factor, max(1, int(request.steps * strength))
        whole, _ = self.plan_from_noise(request, latent.shape[1] * factor, latent.shape[0] * factor)
        noise, schedule = whole.start / whole.schedule.start_scale, whole.schedule.last(steps)
        start, *path = ((latent + sigma * noise) / math.hypot(1, sigma) for sigma in schedule.sigmas.tolist())
        return replace(
            whole,
            schedule=schedule,
            times=whole.times[-steps:],
            contexts=whole.contexts[-steps:],
            start=whole.start if strength == 1 else start,
            step_noise=None if whole.step_noise is None else whole.step_noise[:steps],
            path=[*path, latent],
            editable_mask=editable,
        )

    def decode(self, latent: Tensor) -> Image.Image:
        pixels = _finite(self.engine.decoder(_finite(latent, "the U-Net")[None])[0][0], "the VAE")
        return Image.fromarray(((pixels / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8).cpu().numpy())

    def encode(self, image: Image.Image) -> Tensor:
        """The mean of the VAE's posterior."""
        return self.posterior(self.pixels(image))[0]

    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = self.engine.encoder(pixels[None])
        return _finite(mean[0], "the VAE"), deviation[0]

    def pixels(self, image: Image.Image) -> Tensor:
        """[H, W, 3] in [−1, 1]."""
        return self.upload(image) / 127.5 - 1

    def upload(self, image: Image.Image) -> Tensor:
        """uint8 [H, W, 3] on the engine's device."""
        return torch.from_numpy(np.array(image)).to(self.engine.device)


def _finite(tensor: Tensor, source: str) -> Tensor:
    if not tensor.isfinite().all():
        raise NotFinite(
            f"{source} gave NaN or infinity, so there is no image: try --dtype bf16 or fp32, or lower the "
            "LoRA and guidance scales"
        )
    return tensor
