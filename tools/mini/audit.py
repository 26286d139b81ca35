"""Can the study's instruments be trusted? The pose model and the segmenter against the renderer's labels."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hoifast.perception.perceiver import Perceiver
from tools.mini.render.defects import spoil
from tools.mini.study import Reading, load_perceiver, look, share_interval, table

_SOUNDNESS_EDGES = (0, 0.4, 0.7, 0.95, 1.01)


@dataclass(frozen=True)
class Comparison:
    joints: NDArray[np.float64]  # [J, 3]: the true soundness, the confidence, the error in pixels
    beside: dict[str, list[bool]]  # whether an "intact" or "wrecked" object was found beside a person
    overlaps: list[float]  # mask IoU of the intact objects that were found


def compare(perceiver: Perceiver, seeds: range) -> Comparison:
    """Over the spoilt scenes of `seeds` that still hold a figure."""
    joints, overlaps, beside = [], [], {"intact": [], "wrecked": []}
    for spoilt in filter(lambda each: each.scene.person_mask.any(), map(spoil, seeds)):
        truth = spoilt.scene
        seen = look(perceiver, truth.image, truth.interaction)
        intact, found = truth.object_mask.any(), Reading.of(seen, truth.interaction).beside
        beside["intact" if intact else "wrecked"].append(found)
        if intact and found:
            mask = seen.objects[0].mask
            overlaps.append((mask & truth.object_mask).sum() / (mask | truth.object_mask).sum())
        if seen.people:
            error = np.linalg.norm(seen.joints[:17, :2] - truth.joints[:, :2], axis=1)
            joints.append(np.column_stack([spoilt.soundness, seen.joints[:17, 2], error]))
    return Comparison(np.concatenate([np.empty((0, 3)), *joints]), beside, overlaps)


def audit(model: Path, seeds: range) -> str:
    """Markdown tables, for the pose model and for the segmenter."""
    found = compare(load_perceiver(model, "cpu"), seeds)
    (soundness, confidence, error), beside, overlaps = found.joints.T, found.beside, found.overlaps
    rows = []
    for low, high in pairwise(_SOUNDNESS_EDGES):
        if (chosen := (low <= soundness) & (soundness < high)).any():
            quartiles = ", ".join(f"{each:.2f}" for each in np.percentile(confidence[chosen], [25, 50, 75]))
            rows.append(
                [f"{low:g} to {min(high, 1):g}", chosen.sum(), quartiles, f"{error[chosen].mean():.1f}"]
            )
    pose = table(["Soundness of the joint", "Joints", "Confidence, quartiles", "Mean error, px"], rows)
    objects = table(
        ["Object", "Found beside a person", "Mean mask IoU"],
        [
            ["intact", share_interval(beside["intact"]), f"{np.mean(overlaps):.2f}" if overlaps else "none"],
            ["replaced by blobs of its colours", share_interval(beside["wrecked"]), ""],
        ],
    )
    return f"{pose}\n\n{objects}"
