"""The one denoising step. Drafts, guided passes, replays and inversions all go through it.

Each row has its own timestep, prompt, sampler and guide, and nothing in a step waits for the device.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_engines.engine import Engine

from .run import Pass


def advance(engine: Engine, passes: Sequence[Pass]) -> None:
    """Takes one step of each of `passes`, which have one `shape`."""
    latents = torch.stack([p.latent for p in passes])
    table = torch.stack([p.table[p.step] for p in passes])
    times = [p.run.times[p.step] for p in passes]
    contexts = [p.run.contexts[p.step] for p in passes]

    unet = engine.salient_unet if any(p.guide and p.guide.masks is None for p in passes) else engine.unet
    outputs, *saliency = unet(latents, times, contexts)
    outputs = outputs.expand(-1, 2, -1, -1, -1)  # a lone prompt is its own pair

    degraded = degraded_outputs = None
    masks = _stack([_masks(p, saliency[0][row] if saliency else None) for row, p in enumerate(passes)])
    if masks is not None:
        guides = {row: p.guide for row, p in enumerate(passes) if p.guide}
        degraded = engine.ops.degrade(
            latents, outputs, masks, table, max(g.blur_radius for g in guides.values())
        )
        # An empty mask leaves the latent as it is, so its prediction is one that is already known.
        known = [[outputs[row, p.guide.prompt if p.guide else 0]] * 2 for row, p in enumerate(passes)]
        if wanted := [
            (row, k) for row, g in guides.items() for k in (0, 1) if g.evaluated[passes[row].step][k]
        ]:
            (predictions,) = engine.unet(
                [degraded[row, k] for row, k in wanted],
                [times[row] for row, _ in wanted],
                [contexts[row].narrow(0, guides[row].prompt, 1) for row, _ in wanted],
            )
            for (row, k), prediction in zip(wanted, predictions, strict=True):
                known[row][k] = prediction[0]
        degraded_outputs = torch.stack([output for pair in known for output in pair]).view(degraded.shape)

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
    for row, p in enumerate(passes):
        latent = following[row]
        if p.run.path is not None and p.run.free is not None:
            latent = torch.where(p.run.free, latent, p.run.path[p.step])
        p.latents.append(latent)
        p.terms.append(terms[row])
        p.clean = clean[row]
        p.step += 1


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
