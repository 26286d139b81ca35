"""GeCHO's part of a step: the ControlNet, and the object mask that attention makes for the next step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast.request import PlacementName
from hoifast_engines.engine import Engine


@dataclass(frozen=True, eq=False)
class Control:
    """One image's. What a step adds is stored by its number, so a step that failed can be taken again."""

    placement: PlacementName | None  # None: the mask is fixed
    hole: Tensor  # [H, W], bool
    hint: Tensor  # of the fixed mask; zero if attention places the object
    times: Tensor  # [steps, T'] and [1, tokens, D']: the ControlNet's timesteps and prompt
    context: Tensor
    strengths: Tensor  # [steps, 2]: of the residuals, in the unconditional and the conditional branch
    chosen: Tensor  # [tokens]: the object's, in the prompt that `placement` reads
    name: Tensor  # [1, tokens, D]: the object's name as a prompt of the U-Net
    maps: dict[int, Tensor] = field(default_factory=dict)  # [layers, h', w']: the attention at a step
    masks: dict[int, Tensor] = field(default_factory=dict)  # [h, w]: the mask that conditioned a step


def steer(
    engine: Engine,
    controls: Sequence[Control],
    steps: Sequence[int],
    latents: Tensor,
    times: Sequence[Tensor],
    contexts: Sequence[Tensor],
) -> Tensor:
    """The U-Net's outputs. The ControlNet sees each row's fixed mask, or one from its last attention."""
    rows = list(zip(controls, steps, strict=True))
    outputs, maps = engine.controlled_unet(
        latents,
        times,
        contexts,
        [c.times[step] for c, step in rows],
        [c.context for c in controls],
        _hints(engine, rows),
        [c.strengths[step, -len(contexts[0]) :] for c, step in rows],
        [F.pad(c.chosen, (0, contexts[0].shape[1] - len(c.chosen))) for c in controls],
    )
    found = {row: maps[row] for row, c in enumerate(controls) if c.placement == "token"}
    if apart := [
        row for row, (c, step) in enumerate(rows) if c.placement == "prompt" and step + 1 < len(c.times)
    ]:
        branch = ((latents[row], times[row], controls[row].name, controls[row].chosen) for row in apart)
        found.update(zip(apart, engine.object_attention(*zip(*branch, strict=True))[0], strict=True))
    for row, attention in found.items():
        controls[row].maps[steps[row]] = attention
    return outputs


def _hints(engine: Engine, rows: Sequence[tuple[Control, int]]) -> list[Tensor]:
    hints, factor = [c.hint for c, _ in rows], engine.networks.factor
    for placement in "token", "prompt":  # their maps differ in size
        if moving := {
            row: (c, step) for row, (c, step) in enumerate(rows) if c.placement == placement and step
        }:
            maps = torch.stack([c.maps[step - 1] for c, step in moving.values()])
            masks = engine.ops.object_mask(maps, torch.stack([c.hole for c, _ in moving.values()]))
            (embedded,) = engine.mask_embedding(masks[..., None].float())
            on_latent = masks[:, ::factor, ::factor].clone()
            for (row, (c, step)), hint, mask in zip(moving.items(), embedded, on_latent, strict=True):
                hints[row], c.masks[step] = hint, mask
    return hints
