"""The one denoising step. Drafts, guided passes, replays, inversions and inpainting all go through it.

Each row has its own timestep, prompt, sampler and guide, and nothing in a step waits for the device.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast.sampling.control import steer
from hoifast.sampling.state import SamplingState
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
    guides = [state.guide for state in states if state.guide]
    degraded = predictions = None
    with ExitStack() as overlap:  # until it ends, the conditional outputs may still be under way
        if controls := [state.control for state in states if state.control]:
            outputs = steer(engine, controls, [state.step for state in states], inputs, times, contexts)
        elif any(guide.masks is None for guide in guides):
            assert engine.salient_unet is not None
            outputs, saliency = engine.salient_unet(inputs, times, contexts)
        elif any(any(state.guide.evaluated[state.step]) for state in states if state.guide):
            outputs = overlap.enter_context(engine.guidance_pairs(inputs, times, contexts))
        else:
            (outputs,) = engine.unet(inputs, times, contexts)
        outputs = outputs.expand(-1, 2, -1, -1, -1)  # a lone prompt is its own pair

        masks = _stack(
            [_masks(state, None if saliency is None else saliency[row]) for row, state in enumerate(states)]
        )
        if masks is not None:
            degraded = engine.ops.degrade(
                latents, outputs, masks, table, max(guide.blur_radius for guide in guides)
            )
            predictions = _predict_degraded(engine, states, degraded, outputs)
    degraded_outputs = None if predictions is None else torch.stack(predictions).view(outputs.shape)
    if any(state.plan.guidance_rescale for state in states):
        outputs = torch.stack(
            [state.plan.rescaled(pair) for state, pair in zip(states, outputs, strict=True)]
        )

    following, clean, terms = engine.ops.guided_update(
        latents,
        outputs,
        table,
        degraded,
        degraded_outputs,
        replay_term=_stack(
            [
                None if state.plan.replay_terms is None else state.plan.replay_terms[state.step]
                for state in states
            ]
        ),
        previous=_stack([s.cleans[-1] if s.cleans and s.plan.schedule.multistep else None for s in states]),
        step_noise=_stack(
            [None if state.plan.step_noise is None else state.plan.step_noise[state.step] for state in states]
        ),
    )
    held = [
        latent
        if state.plan.path is None or state.plan.editable_mask is None
        else torch.where(state.plan.editable_mask, latent, state.plan.path[state.step])
        for state, latent in zip(states, following, strict=True)
    ]
    for row, state in enumerate(states):  # last, so that a step that fails moves no state
        if state.solver is not None:
            output = outputs[row, 0].lerp(outputs[row, 1], state.plan.guidance_scale)
            held[row] = state.solver.step(output + terms[row] / Coefficients(*table[row]).from_output)
        state.latents.append(held[row])
        state.terms.append(terms[row])
        state.cleans.append(clean[row])
        state.step += 1


def _predict_degraded(
    engine: Engine, states: Sequence[SamplingState], degraded: Tensor, outputs: Tensor
) -> list[Tensor]:
    """Two for each state."""
    # An empty mask leaves the latent as it is, so its prediction is one that is already known.
    known = [[outputs[row, state.guide.prompt if state.guide else 0]] * 2 for row, state in enumerate(states)]
    served, inputs = [], []
    for row, state in enumerate(states):
        if state.guide is None:
            continue
        guide, context = state.guide, state.contexts[-1:] if state.guide.prompt else state.contexts[:1]
        wanted: dict[tuple[int, ...], Tensor] = {
            (k,): degraded[row, k] for k in (0, 1) if guide.evaluated[state.step][k]
        }
        if guide.merged and len(wanted) == 2:  # Σ wₖ·ε(x̌ₖ) is (Σ wₖ)·ε(their mean), to first order
            first, second = guide.weights[state.step]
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
    if state.guide is None or not state.guide.weights[state.step].any():
        return None
    if state.guide.masks is not None:
        return state.guide.masks[state.step]
    assert saliency is not None
    salient = F.interpolate(saliency[None, :1], state.latent.shape[:2])[0, 0] > 1
    return torch.stack([salient, torch.zeros_like(salient)])


def _stack(rows: Sequence[Tensor | None]) -> Tensor | None:
    """Missing rows are zero. With none present there is nothing to pass."""
    example = next((row for row in rows if row is not None), None)
    if example is None:
        return None
    return torch.stack([torch.zeros_like(example) if row is None else row for row in rows])
