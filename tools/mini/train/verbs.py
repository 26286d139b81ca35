"""The verb classifier that stands in for CLIP as the interaction scorer. It needs no other stage."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor, nn

from hoifast.data.categories import NO_INTERACTION
from hoifast.perception.verbs import union_crop
from tools.mini.render.defects import spoil
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import Scene, box_of, develop, lay_out
from tools.mini.render.shapes import Part
from tools.mini.train.batches import random_seeds
from tools.mini.train.loop import Pool, Run, fit, seeded
from tools.mini.train.spoilt import recoloured

VERBS = [*dict.fromkeys(verb for each in INTERACTIONS for verb in each.verbs), NO_INTERACTION]
SIDE = 64
THRESHOLD = 0.2  # a clear miss: the classifier gives the verb odds of one to four or less
_BATCH = 32
_WIDTHS = (3, 16, 32, 48, 80)


class VerbNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = []
        for before, width in pairwise(_WIDTHS):
            for channels, stride in (before, 2), (width, 1):
                conv = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
                layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        self.features, self.head = nn.Sequential(*layers), nn.Linear(_WIDTHS[-1], len(VERBS))

    def forward(self, crops: Tensor) -> Tensor:
        return self.head(self.features(4 * (crops - 0.5)).mean(dim=(2, 3))).float()


def idle_scene(seed: int) -> Scene:
    """A person and an object that do not interact: it is moved aside, or they are posed for another verb."""
    rng = np.random.default_rng(seed)
    layout = lay_out(rng)
    thing = [shape for shape in layout.shapes if shape.part == Part.OBJECT]
    if rng.random() < 0.5:
        others = [each for each in INTERACTIONS if not set(each.verbs) & set(layout.interaction.verbs)]
        layout = replace(lay_out(rng, others[rng.integers(len(others))]), interaction=layout.interaction)
    else:
        centre = np.concatenate([shape.points for shape in thing]).mean(axis=0)
        shift = [rng.uniform(18, 36) * np.sign(centre[0] - layout.joints[11:13, 0].mean()), 0]
        thing = [replace(shape, points=shape.points + shift) for shape in thing]
    own = [k for k, shape in enumerate(layout.shapes) if shape.part == Part.OBJECT]
    return develop(replace(layout, shapes=[*layout.shapes[: own[0]], *thing, *layout.shapes[own[-1] + 1 :]]))


def _fill(count: int) -> Pool:
    """A third of the scenes are idle. Most of the others have the defects that generated images have."""
    crops, labels = [], []
    for seed in random_seeds(count):
        idle = seed % 3 == 0
        scene, rng = idle_scene(seed) if idle else spoil(seed).scene, np.random.default_rng(seed)
        if scene.person_mask.any() and scene.object_mask.any():
            image = Image.fromarray(scene.image).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2)))
            boxes = (tuple(box_of(m) + rng.normal(0, 2.5, 4)) for m in (scene.person_mask, scene.object_mask))
            crops.append(np.asarray(union_crop(image, *boxes, SIDE)))
            labels.append(
                [verb in ((NO_INTERACTION,) if idle else scene.interaction.verbs) for verb in VERBS]
            )
    return {"crops": torch.from_numpy(np.stack(crops)), "labels": torch.tensor(labels).float()}


def train_verbs(run: Run, steps: int) -> None:
    pool = run.cached("verb-crops", lambda: _fill(8 + run.scaled(12000)))
    model = run.place(seeded(VerbNet))

    def losses(step: int) -> dict[str, Tensor]:
        rows = torch.randint(len(pool["crops"]), (_BATCH,))
        crops = (pool["crops"][rows].flip(2) if step % 2 else pool["crops"][rows]).permute(0, 3, 1, 2) / 255
        logits = model(recoloured(crops - 0.5, deviation=0.25) + 0.5)
        return {"verbs": F.binary_cross_entropy_with_logits(logits, pool["labels"][rows])}

    fit(run, "verbs", model, losses, steps, rate=5e-3)
