"""One image's state in the denoising loop. Latents are fp32 [h, w, C] on the engine's device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hoifast.sampling.control import Control
from hoifast.sampling.schedule import Schedule
from hoifast_kernels.coefficients import Coefficients


@dataclass(frozen=True, eq=False)
class SamplingPlan:
    """All that it takes to sample an image, and so to sample it again."""

    schedule: Schedule
    times: Tensor  # [steps, T]: the timesteps' projections
    contexts: Sequence[Tensor]  # a step: [2, tokens, D], unconditional then conditional; inversion has one
    guidance_scale: float
    start: Tensor
    step_noise: Tensor | None = (
        None  # [steps, h, w, C]: an ancestral sampler's noise, or direct inversion's offsets
    )
    replay_terms: Sequence[Tensor] | None = None  # a step: the guidance of earlier rounds
    path: Sequence[Tensor] | None = None  # of an inverted image: the latent after each step
    editable_mask: Tensor | None = None  # [h, w, 1], bool: if given, all other cells are held to `path`
    inpaint_latents: Tensor | None = (
        None  # [h, w, 1 + C]: an inpainting's mask, and its masked picture's latent
    )


@dataclass(frozen=True, eq=False)
class Guide:
    """Blur guidance under two masks."""

    masks: Tensor | None  # [steps, 2, h, w]; None takes the first from the U-Net's self-attention
    evaluated: Sequence[Sequence[bool]]  # [steps][2], on the host: whether a mask's term needs the U-Net
    weights: tuple[float, float]
    blur_sigma: float
    blur_radius: int
    prompt: int  # which of a step's contexts the degraded latents get
    merged: bool = False  # where both terms need the U-Net, it runs once, between their latents


def coefficient_table(plan: SamplingPlan, guide: Guide | None) -> Tensor:
    """[steps, fields] of `Coefficients`."""
    first, second = guide.weights if guide else (0.0, 0.0)
    row = Coefficients(
        **plan.schedule.coefficients(),
        guidance=plan.guidance_scale,
        first_weight=first,
        second_weight=second,
        blur_sigma=guide.blur_sigma if guide else 1.0,
        blur_radius=guide.blur_radius if guide else 0,
    )
    if not plan.schedule.ancestral:
        row = row._replace(of_step_noise=1.0)  # offsets are added as they are
    return torch.from_numpy(np.stack(np.broadcast_arrays(*row), 1).astype(np.float32)).to(plan.start.device)


class SamplingState:
    """A run under way. `advance` moves it."""

    def __init__(
        self,
        plan: SamplingPlan,
        guide: Guide | None = None,
        *,
        control: Control | None = None,
        label: str = "",
    ) -> None:
        self.plan, self.guide, self.control, self.label = plan, guide, control, label
        self.table = coefficient_table(plan, guide)
        self.step = 0
        self.latents = [plan.start]
        self.clean: Tensor | None = None  # the last step's x̂₀
        self.terms: list[Tensor] = []

    @property
    def steps(self) -> int:
        return len(self.table)

    @property
    def latent(self) -> Tensor:
        return self.latents[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Passes of one shape can share a batch."""
        return (*self.latent.shape, len(self.plan.contexts[0]), self.control is None)

    def replayed(self) -> SamplingPlan:
        """The run that gives this pass's image with no guide."""
        return replace(self.plan, replay_terms=self.terms)
