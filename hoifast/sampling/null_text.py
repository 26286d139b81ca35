"""Null-text inversion (Mokady et al., 2022): tune each step's unconditional embedding to follow a path."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hoifast.sampling.run import Pass, Run
from hoifast_engines.engine import Engine
from hoifast_engines.networks.unet import UNet
from hoifast_kernels import guided_update

UPDATES = 10
BATCH_CELLS = 64 * 64  # the backward pass keeps every activation, so a batch is no more than a 512×512 image


class Tuning(Pass):
    """A pass that `tune` prepares before each step. At the end its run follows `run.path`."""

    def __init__(self, run: Run, embedding: Tensor) -> None:
        assert run.path is not None
        self.contexts = list(run.contexts)
        super().__init__(replace(run, contexts=self.contexts), label="null-text")
        self.embedding, self.targets = embedding.float(), run.path
        self.tuned_step = -1

    @property
    def tuned(self) -> bool:
        return self.tuned_step == self.step

    @property
    def progress(self) -> float:
        """The step's number among 50, which the published rates are for."""
        return 50 * self.step / self.steps


def tune(engine: Engine, passes: Sequence[Tuning]) -> None:
    """Sets the unconditional context of the next step of each of `passes`, which have one shape."""
    size = max(1, BATCH_CELLS // passes[0].latent.shape[:2].numel())
    for first in range(0, len(passes), size):
        some = passes[first : first + size]
        for p, embedding in zip(some, _optimised(engine.differentiable_unet(), some), strict=True):
            p.contexts[p.step] = torch.stack([engine.conditioning.text(embedding), p.contexts[p.step][1]])
            p.embedding, p.tuned_step = embedding, p.step


def _optimised(unet: UNet, passes: Sequence[Tuning]) -> list[Tensor]:
    """A fresh Adam for each row, which stops on its own."""
    columns = zip(
        *(
            (p.latent, p.run.times[p.step], p.table[p.step], p.targets[p.step], p.contexts[p.step][1:])
            for p in passes
        ),
        strict=True,
    )
    latents, times, table, targets, conditional = map(torch.stack, columns)
    (conditional_outputs,) = unet(latents, times, conditional)
    tuned = [p.embedding.clone() for p in passes]
    optimisers = [
        torch.optim.Adam([each], lr=0.01 * (1 - p.progress / 100))
        for each, p in zip(tuned, passes, strict=True)
    ]
    rows = list(range(len(passes)))
    for _ in range(UPDATES):
        embeddings = torch.stack([tuned[row] for row in rows]).requires_grad_()
        with torch.enable_grad():
            (outputs,) = unet(latents[rows], times[rows], unet.conditioning.text(embeddings)[:, None])
            pairs = torch.cat([outputs, conditional_outputs[rows]], 1)
            following, _, _ = guided_update.reference(latents[rows], pairs, table[rows])
            losses = (following - targets[rows]).square().mean((1, 2, 3))
            (slopes,) = torch.autograd.grad(losses.sum(), outputs)
        # The slopes are far too small for fp16, so they go back through the U-Net at a fixed size.
        sizes = 64 * slopes.abs().flatten(1).amax(1).clamp(min=1e-30)
        (gradients,) = torch.autograd.grad(outputs, embeddings, slopes / sizes.view(-1, 1, 1, 1, 1))
        for row, gradient in zip(rows, gradients * sizes.view(-1, 1, 1), strict=True):
            tuned[row].grad = gradient
            optimisers[row].step()
        rows = [
            row
            for row, loss in zip(rows, losses.tolist(), strict=True)
            if loss >= 1e-5 + 2e-5 * passes[row].progress
        ]
        if not rows:
            break
    return tuned
