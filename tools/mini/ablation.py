"""GeCHO's ablation: what the ControlNet, the LoRA and each placement do for the object that is asked for."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hoifast import Pipeline
from hoifast.data.boxes import Box, iou
from hoifast.perception.segmenter import Segmenter

from .render.scene import box_of, render
from .study import mean_interval, plan, share_interval, table

GROWTH = 1.3  # of the mask's boxes: the mean in training. Tight ones would give the place away
FOUND = 0.5  # the segmenter's score
# name: (the adapter's LoRA scale, or None for no adapter; the request's options, where None is the true box)
ARMS = {
    "base": (None, {}),
    "ControlNet, given box": (0, {"object_box": None}),
    "ControlNet and LoRA, given box": (1, {"object_box": None}),
    "ControlNet and LoRA, Token-Attention": (1, {"placement": "token"}),
    "ControlNet and LoRA, Prompt-Attention": (1, {"placement": "prompt"}),
    "ControlNet and LoRA, given box, `--fast`": (1, {"object_box": None, "fast": True}),
}


def _grown(box: Box) -> Box:
    centre = np.tile(np.add(box[:2], box[2:]) / 2, 2)
    return tuple(centre + GROWTH * (box - centre))


def measure_arm(model: Path, arm: str, seeds: range, device: str) -> np.ndarray:
    """For each scene, the IoU of the object's box with the scene's own, or NaN if it is not found."""
    lora, options = ARMS[arm]
    adapter = {"adapter": "none"} if lora is None else {"adapter": model / "adapter", "adapter_lora": lora}
    segmenter, overlaps = Segmenter(model / "segmenter.onnx"), []
    with Pipeline.load(model / "inpaint", device=device, safety_checker=False, **adapter) as pipe:
        jobs = []
        for seed, what, request in zip(seeds, *plan(seeds), strict=True):
            scene = render(seed, what)
            person, place = box_of(scene.person_mask), box_of(scene.object_mask)
            given = {name: value or place for name, value in options.items()}
            future = pipe.submit_inpaint(
                Image.fromarray(scene.image),
                request.prompt,
                object=what.object.name,
                boxes=[_grown(person), _grown(place)],
                seed=seed,
                **given,
            )
            jobs.append((future, what.object.name, place))
        for future, name, place in jobs:
            (found,) = segmenter(torch.tensor(np.asarray(future.result().image)).permute(2, 0, 1)[None])
            best = max(
                (each for each in found if each.label == name), key=lambda each: each.score, default=None
            )
            overlaps.append(iou(best.box, place) if best and best.score >= FOUND else np.nan)
    return np.array(overlaps)


def ablation(model: Path, seeds: range, device: str) -> str:
    """A Markdown table. An object that is not found has an IoU of 0."""
    arms = {arm: measure_arm(model, arm, seeds, device) for arm in ARMS}
    scores = {arm: np.nan_to_num(overlaps) for arm, overlaps in arms.items()}
    rows = [
        [
            arm,
            share_interval(np.isfinite(arms[arm]).tolist()),
            f"{score.mean():.3f}",
            mean_interval(score - scores["base"], 3) if arm != "base" else "",
        ]
        for arm, score in scores.items()
    ]
    return table(["Arm", "Object found", "Mean IoU", "Change from base"], rows)
