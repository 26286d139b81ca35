"""The one denoising step. Drafts, guided passes, replays, inversions and inpainting all go through it.

Each row has its own timestep, prompt, sampler and guide, and nothing in a step waits for the device.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast.sampling.control import steer
from hoifast.sampling.run import Pass
from hoifast_engines.engine import Engine


def advance(engine: Engine, passes: Sequence[Pass]) -> None:
    """Takes one step of each of `passes`, which have one `shape`."""
    latents = torch.stack([p.latent for p in passes])
    table = torch.stack([p.table[p.step] for p in passes])
    times = [p.run.times[p.step] for p in passes]
    contexts = [p.run.contexts[p.step] for p in passes]

    inputs, saliency = latents, None
    if (known := _stack([p.run.known for p in passes])) is not None:
        inputs = torch.cat([latents, known], -1)
    if controls := [p.control for p in passes if p.control]:
        outputs = steer(engine, controls, [p.step for p in passes], inputs, times, contexts)
    elif any(p.guide and p.guide.masks is None for p in passes):
        outputs, saliency = engine.salient_unet(inputs, times, contexts)
    else:
        (outputs,) = engine.unet(inputs, times, contexts)
    outputs = outputs.expand(-1, 2, -1, -1, -1)  # a lone prompt is its own pair

    degraded = degraded_outputs = None
    masks = _stack([_masks(p, None if saliency is None else saliency[row]) for row, p in enumerate(passes)])
    if masks is not None:
        radius = max(p.guide.blur_radius for p in passes if p.guide)
        degraded = engine.ops.degrade(latents, outputs, masks, table, radius)
        degraded_outputs = _predict_degraded(engine, passes, degraded, outputs)

    following, clean, terms = engine.ops.guided_update(
        latents,
        outputs,
        table,
        degraded,
        degraded_outputs,
        kept=_stack([None if p.run.kept is None else p.run.kept[p.step] for p in passes]),
        previous=_stack([p.clean if p.run.schedule.multistep else None for p in passes]),
        fresh=_stack([None if p.run.fresh is None else p.run.fresh[p.step] for p in passes]),
    )
    held = [
        latent
        if p.run.path is None or p.run.free is None
        else torch.where(p.run.free, latent, p.run.path[p.step])
        for p, latent in zip(passes, following, strict=True)
    ]
    for row, p in enumerate(passes):  # last, so that a step that fails moves no pass
        p.latents.append(held[row])
        p.terms.append(terms[row])
        p.clean = clean[row]
        p.step += 1


def _predict_degraded(engine: Engine, passes: Sequence[Pass], degraded: Tensor, outputs: Tensor) -> Tensor:
    # An empty mask leaves the latent as it is, so its prediction is one that is already known.
    known = [[outputs[row, p.guide.prompt if p.guide else 0]] * 2 for row, p in enumerate(passes)]
    served, inputs = [], []
    for row, p in enumerate(passes):
        if p.guide is None:
            continue
        wanted: list[tuple[tuple[int, ...], Tensor]] = [
            ((k,), degraded[row, k]) for k in (0, 1) if p.guide.evaluated[p.step][k]
        ]
        if p.guide.merged and len(wanted) == 2:  # Σ wₖ·ε(x̌ₖ) is (Σ wₖ)·ε(their mean), to first order
            wanted = [
                ((0, 1), degraded[row, 0].lerp(degraded[row, 1], p.guide.weights[1] / sum(p.guide.weights)))
            ]
        for terms, latent in wanted:
            served.append((row, terms))
            inputs.append((latent, p.run.times[p.step], p.run.contexts[p.step].narrow(0, p.guide.prompt, 1)))
    if inputs:
        for (row, terms), prediction in zip(served, engine.unet(*zip(*inputs, strict=True))[0], strict=True):
            for k in terms:
                known[row][k] = prediction[0]
    return torch.stack([output for pair in known for output in pair]).view(degraded.shape)


def _masks(p: Pass, saliency: Tensor | None) -> Tensor | None:
    """[2, h, w] for this step. SAG masks the cells that get more than their share of attention."""
    if p.guide is None:
        return None
    if p.guide.masks is not None:
        return p.guide.masks[p.step]
    assert saliency is not None
    salient = F.interpolate(saliency[None, :1], p.latent.shape[:2])[0, 0] > 1
    return torch.stack([salient, torch.zeros_like(salient)])


def _stack(rows: Sequence[Tensor | None]) -> Tensor | None:
    """Missing rows are zero. With none present there is nothing to pass."""
    example = next((row for row in rows if row is not None), None)
    if example is None:
        return None
    return torch.stack([torch.zeros_like(example) if row is None else row for row in rows])
