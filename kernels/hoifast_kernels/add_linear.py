"""residual + x·Wᵀ in one matmul. The caller gives `residual` up: it may be overwritten."""

import torch
from torch import Tensor


def reference(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(residual.flatten(0, -2), x.flatten(0, -2), weight.T).view(residual.shape)


def fused(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In place, which saves the copy that `addmm` starts with."""
    return residual.flatten(0, -2).addmm_(x.flatten(0, -2), weight.T).view(residual.shape)
