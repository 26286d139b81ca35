"""Rendered scenes as tensors."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from tools.mini.render.scene import Scene, render

# Training renders no seed below this one, which leaves the small seeds to tests and data sets.
FIRST_SEED = 10**9


def random_seeds(count: int) -> list[int]:
    return torch.randint(FIRST_SEED, 2**62, (count,)).tolist()


def random_scenes(count: int) -> list[Scene]:
    return [render(seed) for seed in random_seeds(count)]


def images_of(scenes: Iterable[Scene]) -> Tensor:
    """uint8 [N, 3, H, W], channels last in memory."""
    return torch.from_numpy(np.stack([scene.image for scene in scenes])).permute(0, 3, 1, 2)


def to_signed(images: Tensor) -> Tensor:
    return images / 127.5 - 1


def to_bytes(signed: Tensor) -> Tensor:
    return ((signed.float() + 1) * 127.5).round().clamp(0, 255).byte()
