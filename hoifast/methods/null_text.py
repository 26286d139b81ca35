"""Null-text inversion (Mokady et al., 2022): tune each step's unconditional embedding to follow a path."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hoifast.sampling.state import SamplingPlan, SamplingState
from hoifast_engines.engine import Denoiser, Engine
from hoifast_kernels import guided_update

UPDATES = 10
# The backward pass keeps every activation, so a batch is no more than a 512×512 image.
BATCH_LATENT_PIXELS = 64 * 64


class NullTextState(SamplingState):
    """A state that `tune` prepares before each step. At the end its plan follows `plan.path`.

    `embedding` is the negative prompt's, and `condition` makes a context of one like it.
    """

    def __init__(self, plan: SamplingPlan, embedding: Tensor, condition: Callable[[Tensor], Tensor]) -> None:
        assert plan.path is not None
        self.pairs, self.condition = list(plan.contexts), condition
        super().__init__(replace(plan, contexts=self.pairs), label="null-text")
        self.embedding, self.targets = embedding.float(), plan.path
        self.tuned_step = -1

    @property
    def tuned(self) -> bool:
        return self.tuned_step == self.step

    @property
    def progress(self) -> float:
        """The step's number among 50, which the published rates are for."""
        return 50 * self.step / self.steps


def tune(engine: Engine, states: Sequence[NullTextState]) -> None:
    """Sets the unconditional context of the next step of each of `states`, which have one shape."""
    size = max(1, BATCH_LATENT_PIXELS // states[0].latent.shape[:2].numel())
    for first in range(0, len(states), size):
        some = states[first : first + size]
        for state, embedding in zip(some, _optimised(engine.differentiable_unet(), some), strict=True):
            state.pairs[state.step] = torch.stack([state.condition(embedding), state.pairs[state.step][1]])
            state.embedding, state.tuned_step = embedding, state.step


def _optimised(unet: Denoiser, states: Sequence[NullTextState]) -> list[Tensor]:
    """A fresh Adam for each row, which stops on its own."""
    latents = torch.stack([state.latent for state in states])
    times = torch.stack([state.plan.times[state.step] for state in states])
    table = torch.stack([state.table[state.step] for state in states])
    targets = torch.stack([state.targets[state.step] for state in states])
    conditional = torch.stack([state.pairs[state.step][1:] for state in states])
    (conditional_outputs,) = unet(latents, times, conditional)
    tuned = [state.embedding.clone() for state in states]
    optimisers = [
        torch.optim.Adam([each], lr=0.01 * (1 - state.progress / 100))
        for each, state in zip(tuned, states, strict=True)
    ]
    rows = list(range(len(states)))
    for _ in range(UPDATES):
        embeddings = torch.stack([tuned[row] for row in rows]).requires_grad_()
        with torch.enable_grad():
            contexts = [states[row].condition(each) for row, each in zip(rows, embeddings, strict=True)]
            (outputs,) = unet(latents[rows], times[rows], torch.stack(contexts)[:, None])
            pairs = torch.cat([outputs, conditional_outputs[rows]], 1)
            pairs = torch.stack([states[row].plan.rescaled(pairs[k]) for k, row in enumerate(rows)])
            following, _, _ = guided_update.reference(latents[rows], pairs, table[rows])
            losses = (following - targets[rows]).square().mean((1, 2, 3))
            (slopes,) = torch.autograd.grad(losses.sum(), outputs)
        # The slopes are far too small for fp16, so they go back through the U-Net at a fixed size.
        sizes = 64 * slopes.abs().flatten(1).amax(1).clamp(min=1e-30)
        (gradients,) = torch.autograd.grad(outputs, embeddings, slopes / sizes.view(-1, 1, 1, 1, 1))
        for row, gradient in zip(rows, gradients * sizes.view(-1, 1, 1), strict=True):
            tuned[row].grad = gradient
            optimisers[row].step()
        loss_of = dict(zip(rows, losses.tolist(), strict=True))
        rows = [row for row in rows if loss_of[row] >= 1e-5 + 2e-5 * states[row].progress]
        if not rows:
            break
    return tuned
