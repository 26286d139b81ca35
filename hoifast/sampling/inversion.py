"""Recovers a sampling run that reproduces a given latent."""

import copy
from collections.abc import Generator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_kernels import guided_update

from ..request import Request
from .model import Model
from .run import Pass, Run
from .tasks import Report, Step, Task

OFFSET_BATCH = 8
NULL_TEXT_UPDATES = 10


def invert(model: Model, request: Request, latent: Tensor) -> Generator[Task, None, Run]:
    """DDIM inversion with the conditional prediction, then `request.inversion`'s repair of its error."""
    run = model.run(request, latent)
    conditional = [context[1:] for context in run.contexts]
    upward = Pass(
        Run(run.schedule.inverted(), run.times.flip(0), conditional, 1.0, latent), label="inversion"
    )
    yield upward
    path = upward.latents[::-1]  # path[i] is where step i should start, and path[-1] is the latent
    run = replace(run, start=path[0])
    if request.inversion == "null-text":
        return (yield from _null_text(model, request, run, path))
    return (yield from _direct(run, path))


def _direct(run: Run, path: list[Tensor]) -> Generator[Task, None, Run]:
    """Ju et al., 2023: add to each guided step what it misses the path by. The steps are independent."""
    whole, trials = Pass(run), []
    for step, latent in enumerate(path[:-1]):
        trials.append(trial := copy.copy(whole))
        trial.step, trial.latents, trial.terms = step, [latent], []
    for first in range(0, len(trials), OFFSET_BATCH):
        yield Step(trials[first : first + OFFSET_BATCH])
        yield Report("offsets", min(first + OFFSET_BATCH, len(trials)), len(trials))
    return replace(run, fresh=torch.stack(path[1:]) - torch.stack([trial.latent for trial in trials]))


def _null_text(model: Model, request: Request, run: Run, path: list[Tensor]) -> Generator[Task, None, Run]:
    """Mokady et al., 2022: tune each step's unconditional embedding until the guided step meets the path."""
    embedding, conditional = model.prompt(request.negative_prompt)[0].float(), run.contexts[0][1]
    contexts: list[Tensor] = []
    trial = Pass(replace(run, contexts=contexts))
    for step, target in enumerate(path[1:]):
        embedding = _tuned(model, trial, embedding, conditional, target)
        contexts.append(torch.stack([model.engine.conditioning.text(embedding), conditional]))
        yield Step([trial])
        yield Report("null-text", step + 1, trial.steps)
    return trial.run


def _tuned(model: Model, at: Pass, embedding: Tensor, conditional: Tensor, target: Tensor) -> Tensor:
    unet = model.engine.differentiable_unet()
    latent, time, table = at.latent[None], at.run.times[at.step, None], at.table[at.step, None]
    (conditional_output,) = unet(latent, time, conditional[None, None])
    progress = 50 * at.step / at.steps  # the published rates are for 50 steps
    embedding = embedding.clone().requires_grad_()
    optimiser = torch.optim.Adam([embedding], lr=0.01 * (1 - progress / 100))
    for _ in range(NULL_TEXT_UPDATES):
        with torch.enable_grad():
            (output,) = unet(latent, time, unet.conditioning.text(embedding)[None, None])
            following, _, _ = guided_update.reference(
                latent, torch.cat([output, conditional_output], 1), table
            )
            loss = F.mse_loss(following[0], target)
            (slope,) = torch.autograd.grad(loss, output)
        # The slope is far too small for fp16, so it goes back through the U-Net at a fixed size.
        size = 64 * slope.abs().max().clamp(min=1e-30)
        embedding.grad = torch.autograd.grad(output, embedding, slope / size)[0] * size
        optimiser.step()
        if loss < 1e-5 + 2e-5 * progress:
            break
    return embedding.detach()
