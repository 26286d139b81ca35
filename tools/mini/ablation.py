"""GeCHO's ablation: what the ControlNet, the LoRA and each placement do for the object that is asked for."""

from pathlib import Path

import numpy as np
from PIL import Image

from hoifast import Pipeline
from hoifast.boxes import Box, iou
from tools.mini.render.scene import box_of, render
from tools.mini.study import load_perceiver, look, mean_interval, plan, share_interval, table

GROWTH = 1.3  # of the mask's boxes: the mean in training. Tight ones would give the place away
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
    """[2, scenes]: the IoU of the object's box with the scene's own (NaN if none), and the pose score."""
    lora, options = ARMS[arm]
    adapter = {"adapter": "none"} if lora is None else {"adapter": model / "adapter", "adapter_lora": lora}
    perceiver, readings = load_perceiver(model, device), []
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
            jobs.append((future, what, place))
        for future, what, place in jobs:
            seen = look(perceiver, future.result().image, what)
            boxes = [thing.box for thing in seen.objects if thing.label == what.object.name]
            readings.append((iou(boxes[0], place) if boxes else np.nan, seen.score))
    return np.array(readings).T


def ablation(model: Path, seeds: range, device: str) -> str:
    """A Markdown table. An object that is not found has an IoU of 0."""
    arms = {arm: measure_arm(model, arm, seeds, device) for arm in ARMS}
    base, rows = np.nan_to_num(arms["base"]), []
    for arm, readings in arms.items():
        rows.append(row := [arm, share_interval(np.isfinite(readings[0]).tolist())])
        for own, other in zip(np.nan_to_num(readings), base, strict=True):
            row += [f"{own.mean():.3f}", "" if arm == "base" else mean_interval(own - other, 3)]
    return table(["Arm", "Object found", "IoU", "Change", "Pose confidence", "Change"], rows)
