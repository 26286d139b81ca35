"""PIBG as a function that runs after ComfyUI's classifier-free guidance."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from comfy.samplers import calc_cond_batch
from comfy.utils import ProgressBar
from torch import Tensor

from .inputs import field, make_room, marked, model_fields, model_files, one_each, report, to_rgb

LAST_TIMESTEP = 999
Masks = Callable[[int], Sequence[Tensor]]  # a timestep -> pose and interaction masks, uint8 [B, 1, H, W]


class PibgNode:
    CATEGORY, FUNCTION = "hoifast", "patch"
    DESCRIPTION = "Guides a model at a draft's weak joints and contacts. Sample it with the draft's seed."
    RETURN_TYPES, RETURN_NAMES = ("MODEL", "STRING"), ("model", "summary")
    OUTPUT_TOOLTIPS = ("The guided model.", "What is guided, and why anything is not.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        scale = {"default": 1.0, "min": 0.0, "max": 20.0, "step": 0.1}
        required = {
            "model": field("MODEL", "The model that made the draft."),
            "pose_scale": field("FLOAT", "The strength of guidance at weak joints.", **scale),
            "interaction_scale": field("FLOAT", "The strength of guidance at contacts.", **scale),
        }
        optional = {
            "draft": field("IMAGE", "What the model gives without this node."),
            "pose_mask": field("MASK", "In place of a draft: where pose guidance acts."),
            "interaction_mask": field("MASK", "In place of a draft: where interaction guidance acts."),
            "object": field("STRING", "What the person touches. Empty: the nearest thing.", default=""),
        }
        return {"required": required, "optional": optional | model_fields()}

    def patch(self, model: Any, pose_scale: float, interaction_scale: float, **where: Any) -> tuple[Any, str]:
        given = [where.pop(name, None) for name in ("pose_mask", "interaction_mask")]
        if ("draft" in where) == any(mask is not None for mask in given):
            raise ValueError("PIBG needs either a draft, or masks in its place: connect one of the two.")
        masks, notes = _detected_masks(**where) if "draft" in where else (_given_masks(given), [])
        scales = pose_scale, interaction_scale
        terms = zip(("the pose", "the interaction"), scales, masks(LAST_TIMESTEP), strict=True)
        if guided := [name for name, scale, widest in terms if scale and widest.any()]:
            model = model.clone()
            model.set_model_sampler_post_cfg_function(Guide(masks, scales), disable_cfg1_optimization=True)
        return model, report([f"Guides {' and '.join(guided) or 'nothing'}.", *notes])


def _given_masks(given: list[Tensor | None]) -> Masks:
    masks = [marked(torch.zeros(1, 1) if mask is None else mask) for mask in given]
    return lambda timestep: masks


def _detected_masks(draft: Tensor, object: str = "", **files: str) -> tuple[Masks, list[str]]:
    from hoifast.methods.attention import attention_masks
    from hoifast.perception.perceiver import Perceiver
    from hoifast.presets import PRESETS

    guidance, size = PRESETS["standard"], (draft.shape[2], draft.shape[1])
    perceiver = Perceiver(make_room(), *model_files(files))
    progress, maps, notes = ProgressBar(len(draft)), [], []
    for number, picture in enumerate(to_rgb(draft).permute(0, 3, 1, 2), 1):
        (scene,) = perceiver.detect_scenes(picture[None], [object], [guidance])
        maps.append((scene.pose_points, scene.interaction_points))
        notes += [f"Picture {number}: {note}" for note in scene.notes]
        progress.update(1)

    def masks(timestep: int) -> Sequence[Tensor]:
        both = [attention_masks(each, size, np.array([timestep]), guidance, factor=1) for each in maps]
        return torch.cat(both).byte().split(1, dim=1)

    return masks, notes


@dataclass(eq=False)
class Guide:
    """Adds (s/2)·(ε_u − ε_u(x̌)) for each mask. In denoised latents D, that is (s/2)·(x̌₀ − D_u(x̌))."""

    masks: Masks
    scales: tuple[float, float]

    def __call__(self, step: dict[str, Any]) -> Tensor:
        model, negative, latents, sigma = step["model"], step["uncond"], step["input"], step["sigma"]
        if negative is None:
            raise ValueError("PIBG needs a negative conditioning: sample with a KSampler or a CFGGuider.")
        sampling, clean, denoised = model.model_sampling, step["uncond_denoised"], step["denoised"]
        # The nearest timestep on Stable Diffusion's scale. Other kinds of model count theirs in other ways.
        halfway = [1 - (t + 0.5) / LAST_TIMESTEP for t in range(LAST_TIMESTEP)]
        timestep = bisect_left(halfway, float(sigma[0]), key=sampling.percent_to_sigma)
        for scale, mask in zip(self.scales, self.masks(timestep), strict=True):
            mask = F.interpolate(mask, latents.shape[-2:])
            if scale and mask.any():
                mask = one_each(mask, len(latents), "PIBG's draft or mask").to(clean.device)
                blurred = _blurred_under(mask, clean)  # x̌₀
                degraded = latents + sampling.noise_scaling(sigma, torch.zeros_like(clean), blurred - clean)
                (prediction,) = calc_cond_batch(model, [negative], degraded, sigma, step["model_options"])
                denoised = denoised + scale / 2 * (blurred - prediction)
        return denoised


def _blurred_under(mask: Tensor, clean: Tensor) -> Tensor:
    """Degrades `clean`, [B, C, h, w] with or without an axis of frames, as at a step that has no noise."""
    from hoifast.presets import PRESETS
    from hoifast_kernels import coefficients, degrade

    guidance, latents = PRESETS["standard"], clean.flatten(1, -3).movedim(1, -1).float()
    radius = guidance.blur_size // 2
    row = {"signal": 1, "blur_sigma": guidance.blur_sigma, "blur_radius": radius}
    table = latents.new_tensor([[row.get(name, 0) for name in coefficients.Coefficients._fields]])
    blurred = degrade.reference(latents, latents[:, None], mask, table, radius)
    return blurred[:, 0].movedim(-1, 1).reshape(clean.shape).to(clean.dtype)
