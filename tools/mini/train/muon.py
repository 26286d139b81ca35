"""Muon (Jordan et al., 2024): momentum whose matrix is orthogonalised before each update."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def orthogonalise(matrices: Tensor) -> Tensor:
    """U·Vᵀ of each matrix's SVD, roughly, by five Newton–Schulz steps. [N, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon(torch.optim.Optimizer):
    """Unlike torch's, it takes convolutions, and orthogonalises weights of one shape in one batch."""

    def __init__(self, weights: Iterable[Tensor], lr: float, decay: float, momentum: float = 0.92) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "decay": decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            weights, rate, momentum = group["params"], group["lr"], group["momentum"]
            gradients = torch.stack([weight.grad for weight in weights]).flatten(2)
            velocity = self.state[weights[0]].setdefault("velocity", torch.zeros_like(gradients))
            velocity.lerp_(gradients, 1 - momentum)
            updates = orthogonalise(gradients.lerp_(velocity, momentum))
            # This gives the update the size of Adam's, so that the two can share a rate.
            size = 0.2 * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - rate * group["decay"]).sub_(update.view(weight.shape), alpha=rate * size)
