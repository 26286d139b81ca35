"""A Stable Diffusion checkpoint as the methods see it: from requests to plans, and pictures to latents."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hoifast.errors import InputError, Message, NotFinite, Option
from hoifast.loading.text import Embedding, TextEncoder
from hoifast.presets import ResampleCalibration
from hoifast.request import DISTILLED, InpaintRequest, Request, SamplerName, Sampling
from hoifast.sampling.base import ImageModel, R
from hoifast.sampling.schedule import (
    Schedule,
    distilled_sampler,
    has_zero_snr,
    make_schedule,
    most_steps,
    schedule_of,
    steps_at_strength,
)
from hoifast.sampling.solver import Solver
from hoifast.sampling.state import SamplingPlan
from hoifast.sampling.tensors import TensorOptions
from hoifast_engines.engine import Conditioner, Engine

Size = tuple[int, int]
Draw = Callable[[], Tensor]  # gives the next noise, [h, w, C]
DISTILLED_STEPS = 4
ZERO_SNR_RESCALE = 0.7  # Lin et al., 2024. Without it, such a model's pictures are overexposed
FEW_STEPS = 10  # with more, a trailing sampler is taken to serve an ordinary model


class Model(ImageModel):
    """Use it inside the engine's `exclusive()`.

    One that was made of a diffusers pipeline has that pipeline's `scheduler`, and the `defaults` of its call.
    """

    def __init__(
        self,
        engine: Engine,
        text: TextEncoder,
        scheduler_config: Mapping[str, Any],
        calibration: ResampleCalibration,
        scheduler: Any = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        networks = engine.networks
        super().__init__(engine.device, calibration, networks.native_size, networks.factor)
        self.engine, self.networks, self.text, self.inpaints = engine, networks, text, networks.inpaints
        self.scheduler_config, self._scheduler, self._defaults = scheduler_config, scheduler, defaults or {}
        self._given: dict[int, Embedding] = {}  # the caller's negative (0) and positive (1) embeddings
        # No cache refers back to the model, so dropping a pipeline frees its memory at once.
        self.schedule = lru_cache(8)(partial(_schedule, scheduler_config, scheduler))
        self._times = lru_cache(8)(partial(_times, engine.conditioning))
        self._contexts = lru_cache(4)(partial(_contexts, engine.conditioning))

    def with_lora_set(self, engine: Engine, text: TextEncoder) -> Model:
        """The large cache of contexts stays shared: its keys are the embeddings of one text encoder."""
        view = copy.copy(self)
        view.engine, view.text, view._times = engine, text, lru_cache(2)(partial(_times, engine.conditioning))
        return view

    # Requests.

    def completed(self, request: R) -> R:
        sampler = distilled_sampler(self.scheduler_config)
        if sampler is None and self._scheduler and isinstance(request, Request) and not request.fast:
            sampler = "pipeline"
        request = request.with_defaults(sampler=sampler)
        if request.sampler == "pipeline" and not self._scheduler and request.repeats.origin:
            request = self._nearest(request, "sampler", sampler or "ddim")
        if request.sampler in DISTILLED:
            request = request.with_defaults(steps=DISTILLED_STEPS)
        few_steps = request.sampler == "lcm" or (request.sampler in DISTILLED and request.steps <= FEW_STEPS)
        if few_steps and not self.networks.embeds_guidance:
            request = request.with_defaults(guidance_scale=0.0)
        if has_zero_snr(self.scheduler_config) and request.sampler != "pipeline":
            request = request.with_defaults(guidance_rescale=ZERO_SNR_RESCALE)
        request = request.with_defaults(**self._defaults)
        if isinstance(request, InpaintRequest) and self.inpaints and self.networks.pooled_width:
            request = request.with_defaults(strength=0.99)  # as in diffusers, not from pure noise
        self._check(request := request.resolved())
        return request

    def notes(self, request: Sampling) -> Iterator[str]:
        yield from super().notes(request)
        origin = request.repeats.origin
        if (
            origin
            and origin.release.startswith(("0.1.", "0.2.", "0.3."))
            and has_zero_snr(self.scheduler_config)
        ):
            yield f"hoifast {origin.release} took other timesteps for this model, so the picture may differ."
        if 1 not in self._given:
            yield from self.text.notes(request)
        if request.negative_prompt and not self._has_negative(request):
            yield Message(Option("negative_prompt"), " has no effect without classifier-free guidance.")

    def with_tensors(self, tensors: TensorOptions) -> Model:
        view = super().with_tensors(tensors)
        embeddings = (_embedding(self.engine, tensors, prefix) for prefix in ("negative_", ""))
        view._given = {index: each for index, each in enumerate(embeddings) if each}
        return view

    def embeddings(self, request: Sampling) -> tuple[Embedding, ...]:
        """The negative prompt's, if there is guidance to use it, and the prompt's, at one length."""
        pair = [self._given.get(index, each) for index, each in enumerate(self.text.pair(request))]
        if not self._has_negative(request):
            return (pair[1],)
        short, long = sorted(len(each.hidden) for each in pair)
        if long % short:
            cause = (
                f" and the other prompt have {short} and {long} tokens: give both as embeddings of one length"
            )
            raise InputError(Option("prompt_embeds" if 1 in self._given else "negative_prompt_embeds"), cause)
        return tuple(  # attention cannot tell a prompt from that prompt repeated
            each if len(each.hidden) == long else replace(each, hidden=each.hidden.repeat(long // short, 1))
            for each in pair
        )

    def _has_negative(self, request: Sampling) -> bool:
        return request.guidance_scale >= 1 and not self.networks.embeds_guidance

    def _check(self, request: Sampling) -> None:
        if request.sampler == "pipeline" and not (self._scheduler and isinstance(request, Request)):
            raise InputError(
                Option("sampler", "pipeline"), " is for drafts of a diffusers pipeline: use another sampler"
            )
        if request.steps > (most := most_steps(self.scheduler_config, request.sampler)):
            raise InputError(
                Option("steps"), f" should be at most {most} with {request.sampler}, not {request.steps}"
            )
        if not isinstance(request, Request):
            return
        if request.method == "sag" and self.engine.salient_unet is None:
            raise InputError(
                Option("method", "sag"), " reads a lowered U-Net's attention, and this one runs as it is"
            )
        if request.inversion == "null-text" and not self._has_negative(request):
            raise InputError(
                Option("inversion", "null-text"),
                " tunes the negative prompt, and there is no guidance to use it: use ",
                Option("inversion", "direct"),
            )

    # Plans. Noise is drawn in diffusers' layout and order, so that a seed gives its picture.

    def plan(self, request: Sampling, start: Tensor) -> SamplingPlan:
        """All of the request's steps from `start`, with no noise on the way."""
        schedule, scale = self.schedule(request.sampler, request.steps), request.guidance_scale
        times = self._times(schedule, scale if self.networks.embeds_guidance else 1.0)
        contexts = self._contexts(self.embeddings(request), self.size_of(start))
        return SamplingPlan(schedule, times, [contexts] * len(times), scale, start, request.guidance_rescale)

    def plan_from_noise(self, request: Sampling, size: Size) -> SamplingPlan:
        generator = self.generator(request)
        draw = self._drawing(generator, size)
        if request.sampler != "pipeline":
            return self._noised(request, draw(), draw)
        noise = draw().to(self._noise_dtype(generator))
        solver = partial(Solver, self._scheduler, request.steps, noise, generator, generator.get_state())
        return replace(self.plan(request, solver().latent), solver=solver)

    def plan_from_latent(
        self, request: Sampling, latent: Tensor, editable: Tensor, strength: float
    ) -> SamplingPlan:
        """Repaints the `editable` [h, w, 1] latent pixels, in the last `strength` of the request's steps."""
        draw = self._drawing(torch.Generator().manual_seed(request.seed), self.size_of(latent))
        return replace(self._noised(request, draw(), draw, latent, strength), editable_mask=editable)

    def plan_inpainting(self, request: InpaintRequest, picture: Image.Image, hole: Tensor) -> SamplingPlan:
        """An inpainting U-Net is shown what is around `hole` [H, W]; for any other, that is held fixed."""
        draw, pixels = self._drawing(self.generator(request), picture.size), self.pixels(picture)
        mask = hole[:: self.factor, :: self.factor, None]

        def sampled(pixels: Tensor) -> Tensor:
            mean, deviation = self._posterior(pixels)
            return mean + deviation * draw()

        latent = None if self.inpaints and request.strength == 1 else sampled(pixels)
        noise = draw()
        if not self.inpaints:
            draw()  # diffusers samples the masked picture here, and does not use it
            return replace(self._noised(request, noise, draw, latent, request.strength), editable_mask=mask)
        known = torch.cat([mask, sampled(pixels * ~hole[..., None])], -1)
        return replace(self._noised(request, noise, draw, latent, request.strength), inpaint_latents=known)

    def _noised(
        self, request: Sampling, noise: Tensor, draw: Draw, latent: Tensor | None = None, strength: float = 1
    ) -> SamplingPlan:
        """From `noise`, or from `latent` with as much of it as the last `strength` of the steps remove."""
        whole, steps = self.plan(request, noise), steps_at_strength(request.steps, strength)
        schedule, path = whole.schedule.last(steps), None
        start = schedule.start_scale * noise
        if latent is not None:
            noised = [(latent + sigma * noise) / math.hypot(1, sigma) for sigma in schedule.sigmas.tolist()]
            start, path = start if strength == 1 else noised[0], [*noised[1:], latent]
        return replace(
            whole,
            schedule=schedule,
            times=whole.times[-steps:],
            contexts=whole.contexts[-steps:],
            start=start,
            step_noise=torch.stack([draw() for _ in range(steps)]) if schedule.ancestral else None,
            path=path,
        )

    def _drawing(self, generator: torch.Generator, size: Size) -> Draw:
        shape = self.networks.latent_channels, size[1] // self.factor, size[0] // self.factor

        def draw() -> Tensor:
            dtype = self._noise_dtype(generator)
            noise = torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)
            return noise.to(self.device, torch.float32).permute(1, 2, 0).contiguous()

        return draw

    def _noise_dtype(self, generator: torch.Generator) -> torch.dtype:
        """A caller's generator gives what it would give diffusers."""
        return self.networks.dtype if generator is self.tensors.get("generator") else torch.float32

    # Pictures.

    def size_of(self, latent: Tensor) -> Size:
        return latent.shape[1] * self.factor, latent.shape[0] * self.factor

    def decode(self, latent: Tensor) -> Image.Image:
        pixels = _finite(self.engine.decode(_finite(latent, "the U-Net")), "the VAE")
        return Image.fromarray(((pixels / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8).cpu().numpy())

    def encode(self, image: Image.Image) -> Tensor:
        """The mean of the VAE's posterior."""
        return self._posterior(self.pixels(image))[0]

    def pixels(self, image: Image.Image) -> Tensor:
        """[H, W, 3] in [−1, 1]."""
        return self.upload(image) / 127.5 - 1

    def _posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = self.engine.encode(pixels)
        return _finite(mean, "the VAE"), deviation


def _schedule(config: Mapping[str, Any], scheduler: Any, sampler: SamplerName, steps: int) -> Schedule:
    return schedule_of(scheduler, steps) if sampler == "pipeline" else make_schedule(config, sampler, steps)


def _times(conditioning: Conditioner, schedule: Schedule, guidance_scale: float) -> Tensor:
    return conditioning.time(torch.from_numpy(schedule.timesteps).float(), guidance_scale)


def _contexts(conditioning: Conditioner, embeddings: tuple[Embedding, ...], size: Size) -> Tensor:
    return torch.stack([conditioning.text(each.hidden, each.pooled, size) for each in embeddings])


def _embedding(engine: Engine, tensors: Mapping[str, Any], prefix: str) -> Embedding | None:
    """The caller's `prompt_embeds`, with SDXL's pooled ones."""
    names = f"{prefix}prompt_embeds", f"{prefix}pooled_prompt_embeds"
    hidden, pooled = map(tensors.get, names)
    if hidden is None and pooled is None:
        return None
    for name, width in zip(names, (engine.networks.text_width, engine.networks.pooled_width), strict=True):
        if (found := tensors[name].shape[-1] if name in tensors else None) != width:
            fault = "is needed too" if found is None else f"should be {width} wide, not {found},"
            raise InputError(Option(name), f" {fault if width else 'is of no use'} for this model")
    assert hidden is not None
    return Embedding(hidden[0], None if pooled is None else pooled[0])


def _finite(tensor: Tensor, source: str) -> Tensor:
    if not tensor.isfinite().all():
        raise NotFinite(
            f"{source} gave NaN or infinity, so there is no image: try ",
            Option("dtype", "bf16"),
            " or fp32, or lower the LoRA and guidance scales",
        )
    return tensor
