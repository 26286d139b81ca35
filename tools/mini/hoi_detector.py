"""A small HOI detector for scenes with one person and one object, trained from scratch in seconds."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from hoifast.data.hico import Labelled, Pair
from tools.mini.hoi_map import Prediction
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import SIZE

CATEGORIES = [category for each in INTERACTIONS for category in each.categories]
SIDE, GRID, BATCH, RATE = 64, 8, 32, 3e-3
_WIDTHS = (3, 16, 32, 48)
_MIRROR = torch.tensor([-1, 1, -1, 1])


class Examples(NamedTuple):
    pixels: Tensor  # uint8 [N, 3, SIDE, SIDE]
    boxes: Tensor  # [N, 2, 4]: the person and the object, from 0 to 1
    labels: Tensor  # [N, len(CATEGORIES)]

    @classmethod
    def read(cls, images: Sequence[Labelled], folder: Path) -> "Examples":
        """Each image's first person and object, with all their verbs."""
        pixels, boxes, labels = [], [], []
        for image in images:
            with Image.open(folder / image.name) as picture:
                pixels.append(np.asarray(picture.reduce(SIZE // SIDE)))
            boxes.append(couple := (image.pairs[0].person, image.pairs[0].object))
            true = {pair.category for pair in image.pairs if (pair.person, pair.object) == couple}
            labels.append([category in true for category in CATEGORIES])
        stacked = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
        return cls(stacked, torch.tensor(boxes) / SIZE, torch.tensor(labels).float())

    def joined(self, other: "Examples") -> "Examples":
        return Examples(*map(torch.cat, zip(self, other, strict=True)))


class HoiDetector(nn.Module):
    """A person query and an object query each attend to the feature map, and read a box from it."""

    def __init__(self) -> None:
        super().__init__()
        width, layers = _WIDTHS[-1], []
        for before, after, stride, dilation in (
            *((*widths, 2, 1) for widths in pairwise(_WIDTHS)),
            *((width, width, 1, dilation) for dilation in (1, 2, 1)),
        ):
            convolution = nn.Conv2d(before, after, 3, stride, dilation, dilation, bias=False)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        self.features, self.queries = nn.Sequential(*layers), nn.Conv2d(width, 2 * 5, 1)
        self.classifier = nn.Linear(2 * width, len(CATEGORIES))
        along = (torch.arange(GRID) + 0.5) / GRID
        self.register_buffer("centres", torch.stack(torch.meshgrid(along, along, indexing="xy")).flatten(1))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [N, 2, 4], and logits [N, len(CATEGORIES)]."""
        features = self.features(pixels / 64 - 2)
        attention, offsets, sizes = self.queries(features).reshape(-1, 2, 5, GRID**2).split([1, 2, 2], dim=2)
        attention = attention.softmax(-1)
        centre = (attention * (self.centres + offsets / GRID)).sum(-1)
        half = (attention * sizes.sigmoid()).sum(-1) / 2
        attended = attention[:, :, 0] @ features.flatten(2).mT
        return torch.cat([centre - half, centre + half], -1), self.classifier(attended.flatten(1))


def fit(detector: HoiDetector, examples: Examples, steps: int) -> None:
    """With random mirroring and shifts, so that synthetic images get no credit for what those can do."""
    optimizer = torch.optim.AdamW(detector.train().parameters(), RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        rows = torch.randint(len(examples.pixels), (BATCH,))
        pixels, boxes, labels = (each[rows] for each in examples)
        if step % 2:
            pixels, boxes = pixels.flip(-1), torch.tensor([1, 0, 1, 0]) + boxes[..., [2, 1, 0, 3]] * _MIRROR
        shift = torch.randint(-3, 4, (2,))
        pixels, boxes = pixels.roll(shift.tolist(), (3, 2)), boxes + shift.repeat(2) / SIDE
        predicted, logits = detector(pixels.contiguous(memory_format=torch.channels_last))
        loss = 5 * F.l1_loss(predicted, boxes) + 2 * generalized_box_iou_loss(predicted, boxes, "mean")
        (loss + 2 * F.binary_cross_entropy_with_logits(logits, labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.inference_mode()
def predict(detector: HoiDetector, examples: Examples) -> list[list[Prediction]]:
    """The logits are the scores: as probabilities, confident ones would tie at 1."""
    boxes, logits = detector.eval()(examples.pixels)
    return [
        [
            (Pair(tuple(person), tuple(thing), each), score)
            for each, score in zip(CATEGORIES, scores, strict=True)
        ]
        for (person, thing), scores in zip((boxes * SIZE).tolist(), logits.tolist(), strict=True)
    ]
