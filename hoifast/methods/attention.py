"""PIBG's masks. They need no engine and no diffusers, so other programs' samplers can use them."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoifast.perception.scene import REFERENCE_SIDE
from hoifast.presets import Guidance
from hoifast_kernels.attention_masks import reference

Points = NDArray[np.float32]  # [P, 3]: x, y and weight, in the pixels of the image that is sampled


def attention_masks(
    maps: tuple[Points, Points],
    size: tuple[int, int],
    timesteps: NDArray[np.float64],
    guidance: Guidance,
    factor: int,
    device: torch.device | str = "cpu",
    kernel: Callable[..., Tensor] = reference,
) -> Tensor:
    """M_t = (map > φ_t) for the pose and interaction maps, as [steps, 2, h, w]."""
    width, height = size
    points = np.zeros((2, max(1, *map(len, maps)), 3))
    for padded, found in zip(points, maps, strict=True):
        padded[: len(found)] = found
    variances = np.array([guidance.pose_variance, guidance.interaction_variance])
    variances = variances * height * width / REFERENCE_SIDE**2
    thresholds = guidance.threshold * (1 + guidance.threshold_swing * np.cos(np.pi * timesteps / 2000))
    arrays = points, variances, np.stack([thresholds] * 2)
    inputs = (torch.tensor(array, dtype=torch.float32, device=device) for array in arrays)
    return kernel(*inputs, height, width, factor).transpose(0, 1)
