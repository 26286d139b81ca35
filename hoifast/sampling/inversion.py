"""Recovers a sampling run that reproduces a given latent."""

import copy
from collections.abc import Generator
from dataclasses import replace

import torch
from torch import Tensor

from hoifast.request import Request
from hoifast.sampling.model import Model
from hoifast.sampling.null_text import Tuning
from hoifast.sampling.run import Pass, Run
from hoifast.sampling.tasks import Step, Task
from hoifast_engines.usage import BATCH_CELLS


def offset_batch(cells: int) -> int:
    """How many steps of direct inversion are taken at once, for a latent of so many cells."""
    return max(1, min(8, BATCH_CELLS // cells))


def invert(model: Model, request: Request, latent: Tensor) -> Generator[Task, None, Run]:
    """DDIM inversion with the conditional prediction, then `request.inversion`'s repair of its error."""
    run = model.run(request, latent)
    conditional = [context[1:] for context in run.contexts]
    upward = Pass(
        Run(run.schedule.inverted(), run.times.flip(0), conditional, 1.0, latent), label="inversion"
    )
    yield upward
    path = upward.latents[::-1]  # path[i] is where step i should start, and path[-1] is the latent
    run = replace(run, start=path[0], path=path[1:])
    if request.inversion == "null-text":
        tuning = Tuning(run, model.prompt(request.negative_prompt)[0])
        yield tuning
        return tuning.run
    return (yield from _direct(run, path))


def _direct(run: Run, path: list[Tensor]) -> Generator[Task, None, Run]:
    """Ju et al., 2023: add to each guided step what it misses the path by. The steps are independent."""
    whole, trials = Pass(run), []
    for step, latent in enumerate(path[:-1]):
        trials.append(trial := copy.copy(whole))
        trial.step, trial.latents, trial.terms = step, [latent], []
    size = offset_batch(run.start.shape[:2].numel())
    for first in range(0, len(trials), size):
        yield Step(trials[first : first + size])
    return replace(run, fresh=torch.stack(path[1:]) - torch.stack([trial.latent for trial in trials]))
