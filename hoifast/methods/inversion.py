"""Recovers a sampling run that reproduces a given latent."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hoifast.methods.job import Job, StepOnce
from hoifast.methods.null_text import NullTextState
from hoifast.request import Request
from hoifast.sampling.model import Model
from hoifast.sampling.state import SamplingPlan, SamplingState
from hoifast_engines.graph_spec import BATCH_LATENT_PIXELS


def offset_batch(latent_pixels: int) -> int:
    """How many steps of direct inversion are taken at once, for a latent of this area."""
    return max(1, min(8, BATCH_LATENT_PIXELS // latent_pixels))


def invert(model: Model, request: Request, latent: Tensor) -> Job[SamplingPlan]:
    """DDIM inversion with the conditional prediction, then `request.inversion`'s repair of its error."""
    plan = model.plan(request, latent)
    conditional = [context[-1:] for context in plan.contexts]
    inverted = SamplingPlan(plan.schedule.inverted(), plan.times.flip(0), conditional, 1.0, latent)
    yield (upward := SamplingState(inverted, label="inversion"))
    path = upward.latents[::-1]  # path[i] is where step i should start, and path[-1] is the latent
    plan = replace(plan, start=path[0], path=path[1:])
    if request.inversion == "null-text":
        negative, size = model.embeddings(request)[0], model.size_of(latent)
        condition = partial(model.engine.conditioning.text, pooled=negative.pooled, size=size)
        tuning = NullTextState(plan, negative.hidden.to(latent.device), condition)
        yield tuning
        return tuning.plan
    return (yield from _direct(plan, path))


def _direct(plan: SamplingPlan, path: list[Tensor]) -> Job[SamplingPlan]:
    """Ju et al., 2023: add to each guided step what it misses the path by. The steps are independent."""
    whole, trials = SamplingState(plan), []
    for step, latent in enumerate(path[:-1]):
        trials.append(trial := copy.copy(whole))
        trial.step, trial.latents, trial.cleans, trial.terms = step, [latent], [], []
    size = offset_batch(plan.start.shape[:2].numel())
    for first in range(0, len(trials), size):
        yield StepOnce(trials[first : first + size])
    return replace(plan, step_noise=torch.stack(path[1:]) - torch.stack([trial.latent for trial in trials]))
