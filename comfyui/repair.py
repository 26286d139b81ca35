"""`hoifast.repair`, with ComfyUI's sampler as its painter."""

from dataclasses import dataclass, fields
from typing import Any

import nodes
import numpy as np
import torch
import torch.nn.functional as F
from comfy.latent_formats import SD15
from PIL.Image import Image, fromarray
from torch import Tensor

from .inputs import field, make_room, marked, model_fields, model_files, one_each, report, to_rgb
from .pibg import Guide

KSAMPLER_INPUTS = "model", "positive", "negative", "seed", "steps", "cfg", "sampler_name", "scheduler"
PLACED = {"control": "a ControlNet", "area": "an area", "mask": "a mask", "gligen": "a GLIGEN box"}


class RepairNode:
    CATEGORY, FUNCTION = "hoifast", "repair"
    DESCRIPTION = "Repaints each limb, or a mask, several times, and keeps what a pose model clearly prefers."
    RETURN_TYPES = ("IMAGE", "MASK", "IMAGE", "STRING")
    RETURN_NAMES, OUTPUT_IS_LIST = ("image", "changed", "candidates", "summary"), (False, False, True, False)
    OUTPUT_TOOLTIPS = ("The best picture.", "The pixels that changed.", "Every repaint.", "What was done.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        sampler = nodes.KSampler.INPUT_TYPES()["required"]
        required = {
            "image": field("IMAGE", "The pictures to repair, of any size."),
            "vae": field("VAE", "The model's VAE."),
            **{name: sampler[name] for name in KSAMPLER_INPUTS},
            "denoise": field("FLOAT", "Of the strongest repaint.", default=0.6, min=0.05, max=1, step=0.01),
            "candidates": field("INT", "Repaints of each crop in a round.", default=4, min=1, max=16),
            "size": field("INT", "Of a crop. 0: 512 for SD 1 or 2, else 1024.", default=0, min=0, step=64),
            "uncropped": field("BOOLEAN", "Give each candidate as a whole picture.", default=False),
        }
        mask = field("MASK", "What is broken, and must change. Without it, every limb is tried.")
        return {"required": required, "optional": {"mask": mask, **model_fields()}}

    def repair(self, image: Tensor, seed: int, denoise: float, uncropped: bool, **options: Any) -> tuple:
        import hoifast

        painter = Painter(**{each.name: options.pop(each.name) for each in fields(Painter)})
        critic = hoifast.PoseCritic(*model_files(options), device=make_room())
        is_small = isinstance(painter.model.get_model_object("latent_format"), SD15)
        options["size"] = options["size"] or (512 if is_small else 1024)
        if (masks := options.pop("mask", None)) is not None:
            masks = F.interpolate(marked(masks), image.shape[1:3], mode="nearest-exact")[:, 0]
            if len(image) == 1:  # a detector node may give one mask for each thing that it found
                masks = masks.any(0, keepdim=True)
            masks = one_each(255 * masks, len(image), "mask")

        best = image.expand(-1, -1, -1, max(3, image.shape[-1])).cpu().clone()
        changed, repaints, lines = torch.zeros(image.shape[:3], dtype=torch.bool), [], []
        for k, source in enumerate(to_rgb(image)):
            if masks is not None and not masks[k].any():  # as from a detector that found nothing
                lines.append("unchanged: the mask is empty. Disconnect it to try every limb.")
                continue
            options |= {"seed": seed + k, "mask": None if masks is None else fromarray(masks[k].numpy())}
            result = hoifast.repair(fromarray(source.numpy()), painter, critic, strength=denoise, **options)
            changed[k] = _tensor(result.mask)[0] > 0  # the other pixels keep more than their 8 bits
            best[k, ..., :3][changed[k]] = _tensor(result.image)[0, changed[k]].to(best.dtype)
            skipped = f". Too many crops to try: {', '.join(result.skipped)}" if result.skipped else ""
            lines.append(result.summary + skipped)
            for a, attempt in enumerate(result.attempts):
                wholes = (result.choose(a, c).image for c in range(len(attempt.candidates)))
                repaints += [_tensor(whole if uncropped else whole.crop(attempt.box)) for whole in wholes]
        return best, changed.float(), repaints or [image], report(lines)  # an empty list stops later nodes


@dataclass
class Painter:
    model: Any
    vae: Any
    positive: Any
    negative: Any
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str

    def __post_init__(self) -> None:
        found = [PLACED[key] for _, each in (*self.positive, *self.negative) for key in PLACED if key in each]
        patches = self.model.model_options.get("sampler_post_cfg_function", ())
        if found := found + ["PIBG" for patch in patches if isinstance(patch, Guide)]:
            raise ValueError(
                f"The repair paints crops, but {found[0]} is laid out for the whole picture. "
                "Connect the model and the conditionings from before that node."
            )

    def __call__(self, picture: Image, mask: Image, box: object, seeds: Any, strengths: Any) -> list[Image]:
        cell = self.vae.spacial_compression_encode()  # the VAE would cut off what fills no latent pixel
        size = round(picture.width / cell) * cell, round(picture.height / cell) * cell
        inpainting = nodes.InpaintModelConditioning().encode(
            self.positive, self.negative, _tensor(picture.resize(size)), self.vae, _tensor(mask.resize(size))
        )
        settings = self.steps, self.cfg, self.sampler_name, self.scheduler, *inpainting
        latents = [
            nodes.common_ksampler(self.model, seed, *settings, denoise=strength)[0]
            for seed, strength in zip(seeds, strengths, strict=True)
        ]
        images = torch.cat([nodes.VAEDecode().decode(self.vae, latent)[0] for latent in latents])
        if not images.isfinite().all():
            raise ValueError("The model or the VAE gave NaN. Lower cfg, or start ComfyUI with --fp32-vae.")
        make_room()  # the critic is next
        return [fromarray(image.numpy()) for image in to_rgb(images)]


def _tensor(picture: Image) -> Tensor:
    return torch.from_numpy(np.array(picture))[None] / 255
