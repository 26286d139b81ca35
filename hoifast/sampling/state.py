"""One image's state in the denoising loop. Latents are fp32 [h, w, C] on the engine's device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoifast.sampling.control import Control
from hoifast.sampling.schedule import Schedule
from hoifast.sampling.solver import Solver
from hoifast.sampling.terms import Term
from hoifast_kernels.coefficients import Coefficients


@dataclass(frozen=True, eq=False)
class SamplingPlan:
    """All that it takes to sample an image, and so to sample it again."""

    schedule: Schedule
    times: Tensor  # [steps, T]: the timesteps, as the denoiser's conditioning gives them
    contexts: Sequence[Tensor]  # a step: [2, tokens, D], unconditional then conditional; or the latter alone
    guidance_scale: float
    start: Tensor
    guidance_rescale: float = 0.0
    # [steps, h, w, C]: an ancestral sampler's noise, or direct inversion's offsets
    step_noise: Tensor | None = None
    replay_terms: Sequence[Tensor] | None = None  # a step: the guidance of earlier rounds
    path: Sequence[Tensor] | None = None  # of an inverted or a noised image: the latent after each step
    editable_mask: Tensor | None = None  # [h, w, 1], bool: if given, all other latent pixels follow `path`
    inpaint_latents: Tensor | None = None  # [h, w, 1 + C]: an inpainting U-Net's mask and masked picture
    solver: Callable[[], Solver] | None = None  # makes what takes the steps, under the `pipeline` sampler

    def held(self, latent: Tensor, step: int) -> Tensor:
        if self.path is None or self.editable_mask is None:
            return latent
        return torch.where(self.editable_mask, latent, self.path[step])

    def rescaled(self, outputs: Tensor) -> Tensor:
        """The pair [2, h, w, C] whose guided output is nearer to the conditional one's standard deviation."""
        if not self.guidance_rescale or self.guidance_scale <= 1:
            return outputs
        unconditional, conditional = outputs
        guided = unconditional.lerp(conditional, self.guidance_scale)
        change = self.guidance_rescale * (conditional.std() / guided.std() - 1) * guided
        return torch.stack([unconditional, conditional + change / self.guidance_scale])


@dataclass(frozen=True, eq=False)
class Blur:
    """The guidance that the fused kernels compute: PIBG's two terms, or SAG's one."""

    masks: Tensor | None  # [steps, 2, h, w]; None takes the first from the U-Net's self-attention
    evaluated: NDArray[np.bool_]  # [steps, 2], on the host: whether a mask's term needs the U-Net
    weights: NDArray[np.float64]  # [steps, 2]
    sigma: float
    radius: int
    prompt: int  # which of a step's contexts the degraded latents get
    merged: bool = False  # where both terms need the U-Net, it runs once, between their latents


def coefficient_table(plan: SamplingPlan, blur: Blur | None) -> Tensor:
    """[steps, fields] of `Coefficients`."""
    first, second = blur.weights.T if blur else (0.0, 0.0)
    row = Coefficients(
        **plan.schedule.coefficients(),
        guidance=plan.guidance_scale,
        first_weight=first,
        second_weight=second,
        blur_sigma=blur.sigma if blur else 1.0,
        blur_radius=blur.radius if blur else 0,
    )
    if not plan.schedule.ancestral:
        row = row._replace(of_step_noise=1.0)  # offsets are added as they are
    return torch.from_numpy(np.stack(np.broadcast_arrays(*row), 1).astype(np.float32)).to(plan.start.device)


class SamplingState:
    """A plan that is being sampled. `advance` moves it."""

    def __init__(
        self,
        plan: SamplingPlan,
        blur: Blur | None = None,
        *,
        term: Term | None = None,
        control: Control | None = None,
        label: str = "",
    ) -> None:
        self.plan, self.blur, self.term, self.control, self.label = plan, blur, term, control, label
        self.table = coefficient_table(plan, blur)
        self.solver = plan.solver() if plan.solver else None
        self.step = 0
        self.latents = [plan.start]
        self.cleans: list[Tensor] = []  # each step's x̂₀
        self.terms: list[Tensor] = []  # and what it added to classifier-free guidance

    @property
    def steps(self) -> int:
        return len(self.table)

    @property
    def latent(self) -> Tensor:
        return self.latents[-1]

    @property
    def contexts(self) -> Tensor:
        """The next step's. At a guidance scale of 1 the unconditional prediction cancels, unless guided."""
        contexts = self.plan.contexts[self.step]
        return contexts[-1:] if self.plan.guidance_scale == 1 and not (self.blur or self.term) else contexts

    @property
    def batch_key(self) -> Hashable:
        """States with one key can share a step. It holds the numbers of prompts and of their tokens."""
        return self.latent.shape, self.contexts.shape, self.control is None

    def replayed(self) -> SamplingPlan:
        """The plan that gives the same image with no guidance of its own."""
        return replace(self.plan, replay_terms=self.terms)

    def skip_unguided_steps(self, earlier: "SamplingState") -> None:
        """Takes the steps before the first blurred one from `earlier`, the pass that this plan replays."""
        assert self.blur is not None
        self.step = step = int(self.blur.weights.any(1).argmax())
        self.latents = earlier.latents[: step + 1]
        self.cleans, self.terms = earlier.cleans[:step], earlier.terms[:step]
        if self.solver and earlier.solver:
            for output in earlier.solver.outputs[:step]:
                self.solver.step(output)
