"""The one denoising step. Drafts, guided passes, replays, inversions and inpainting all go through it.

Each row has its own timestep, prompt, sampler and guidance, and nothing in a step waits for the device.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast.errors import InputError
from hoifast.sampling.control import steer
from hoifast.sampling.state import SamplingState
from hoifast.sampling.terms import Step
from hoifast_engines.engine import Engine
from hoifast_kernels.coefficients import Coefficients


def advance(engine: Engine, states: Sequence[SamplingState]) -> None:
    """Takes one step of each of `states`, which have one `batch_key`."""
    latents = torch.stack([state.latent for state in states])
    table = torch.stack([state.table[state.step] for state in states])
    times = [state.plan.times[state.step] for state in states]
    contexts = [state.contexts for state in states]

    inputs, saliency = latents, None
    if (known := _stack([state.plan.inpaint_latents for state in states])) is not None:
        inputs = torch.cat([latents, known], -1)
    blurs = [state.blur for state in states if state.blur]
    degraded = predictions = None
    with ExitStack() as overlap:  # until it ends, the conditional outputs may still be under way
        if controls := [state.control for state in states if state.control]:
            outputs = steer(engine, controls, [state.step for state in states], inputs, times, contexts)
        elif any(blur.masks is None for blur in blurs):
            assert engine.salient_unet is not None
            outputs, saliency = engine.salient_unet(inputs, times, contexts)
        elif any(any(state.blur.evaluated[state.step]) for state in states if state.blur):
            outputs = overlap.enter_context(engine.guidance_pairs(inputs, times, contexts))
        else:
            (outputs,) = engine.unet(inputs, times, contexts)
        outputs = outputs.expand(-1, 2, -1, -1, -1)  # a lone prompt is its own pair

        masks = _stack(
            [_masks(state, None if saliency is None else saliency[row]) for row, state in enumerate(states)]
        )
        if masks is not None:
            degraded = engine.ops.degrade(latents, outputs, masks, table, max(blur.radius for blur in blurs))
            predictions = _predict_degraded(engine, states, degraded, outputs)
    degraded_outputs = None if predictions is None else torch.stack(predictions).view(outputs.shape)
    added = _stack([_added_term(engine, state, outputs[row]) for row, state in enumerate(states)])
    if any(state.plan.guidance_rescale for state in states):
        outputs = torch.stack([state.plan.rescaled(outputs[row]) for row, state in enumerate(states)])

    previous = _stack([s.cleans[-1] if s.cleans and s.plan.schedule.multistep else None for s in states])
    noise = _stack([None if s.plan.step_noise is None else s.plan.step_noise[s.step] for s in states])
    following, clean, terms = engine.ops.guided_update(
        latents, outputs, table, degraded, degraded_outputs, added, previous, noise
    )
    held = [state.plan.held(latent, state.step) for state, latent in zip(states, following, strict=True)]
    for row, state in enumerate(states):  # last, so that a step that fails moves no state
        if state.solver is not None:
            output = outputs[row, 0].lerp(outputs[row, 1], state.plan.guidance_scale)
            held[row] = state.solver.step(output + terms[row] / Coefficients(*table[row]).from_output)
        state.latents.append(held[row])
        state.terms.append(terms[row])
        state.cleans.append(clean[row])
        state.step += 1


def _added_term(engine: Engine, state: SamplingState, outputs: Tensor) -> Tensor | None:
    """What earlier rounds added at this step, plus the state's own `term`."""
    plan, index = state.plan, state.step
    replayed = None if plan.replay_terms is None else plan.replay_terms[index]
    if state.term is None:
        return replayed
    sigma = float(plan.schedule.sigmas[index])
    signal = 1 / math.hypot(1, sigma)

    def epsilon(latent: Tensor, output: Tensor) -> Tensor:
        return signal * (output + sigma * latent) if plan.schedule.predicts_velocity else output

    def predict(latent: Tensor, conditional: bool) -> Tensor:
        context = state.contexts[-1:] if conditional else state.contexts[:1]
        return epsilon(latent, engine.unet([latent], [plan.times[index]], [context])[0][0, 0])

    x, timestep = state.latent, float(plan.schedule.timesteps[index])
    pair = epsilon(x, outputs)
    term = state.term(Step(index, timestep, signal, sigma * signal, x, pair[0], pair[1], predict))
    if term is None:
        return replayed
    if not isinstance(term, Tensor) or (term.shape, term.device) != (x.shape, x.device):
        raise InputError(
            f"a guidance term should be None, or a tensor of shape {list(x.shape)} on {x.device}"
        )
    return term.detach().float() + (0 if replayed is None else replayed)


def _predict_degraded(
    engine: Engine, states: Sequence[SamplingState], degraded: Tensor, outputs: Tensor
) -> list[Tensor]:
    """Two for each state."""
    # An empty mask leaves the latent as it is, so its prediction is one that is already known.
    known = [[outputs[row, state.blur.prompt if state.blur else 0]] * 2 for row, state in enumerate(states)]
    served, inputs = [], []
    for row, state in enumerate(states):
        if state.blur is None:
            continue
        blur, context = state.blur, state.contexts[-1:] if state.blur.prompt else state.contexts[:1]
        wanted: dict[tuple[int, ...], Tensor] = {
            (k,): degraded[row, k] for k in (0, 1) if blur.evaluated[state.step][k]
        }
        if blur.merged and len(wanted) == 2:  # Σ wₖ·ε(x̌ₖ) is (Σ wₖ)·ε(their mean), to first order
            first, second = blur.weights[state.step]
            wanted = {(0, 1): degraded[row, 0].lerp(degraded[row, 1], second / (first + second))}
        for terms, latent in wanted.items():
            served.append((row, terms))
            inputs.append((latent, state.plan.times[state.step], context))
    if inputs:
        for (row, terms), prediction in zip(served, engine.unet(*zip(*inputs, strict=True))[0], strict=True):
            for k in terms:
                known[row][k] = prediction[0]
    return [output for pair in known for output in pair]


def _masks(state: SamplingState, saliency: Tensor | None) -> Tensor | None:
    """[2, h, w] for this step. SAG masks the latent pixels that get more than their share of attention."""
    if state.blur is None or not state.blur.weights[state.step].any():
        return None
    if state.blur.masks is not None:
        return state.blur.masks[state.step]
    assert saliency is not None
    salient = F.interpolate(saliency[None, :1], state.latent.shape[:2])[0, 0] > 1
    return torch.stack([salient, torch.zeros_like(salient)])


def _stack(rows: Sequence[Tensor | None]) -> Tensor | None:
    """Missing rows are zero. With none present there is nothing to pass."""
    example = next((row for row in rows if row is not None), None)
    if example is None:
        return None
    return torch.stack([torch.zeros_like(example) if row is None else row for row in rows])
