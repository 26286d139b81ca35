"""The numbers that one image needs at one denoising step.

The guidance kernels read them from an fp32 table [B, fields], so every row of a batch can have its own
timestep, sampler and guidance.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from hoifast_kernels.language import jit, tl


class Coefficients(NamedTuple):
    # x_t = signal·x₀ + noise·ε
    signal: Any
    noise: Any
    # ε = from_output·(the U-Net's output) + from_latent·x_t, which covers ε- and v-prediction
    from_output: Any
    from_latent: Any
    # x_next = of_clean·x̂₀ + of_epsilon·ε + of_previous·(the previous step's x̂₀) + of_step_noise·(fresh noise)
    of_clean: Any
    of_epsilon: Any
    of_previous: Any
    of_step_noise: Any
    # ε = ε_u + guidance·(ε_c − ε_u) + Σ weight·(ε_u − ε(x̌)), over the two masks
    guidance: Any
    first_weight: Any
    second_weight: Any
    # The Gaussian that degrades x̂₀
    blur_sigma: Any
    blur_radius: Any


def unpack(table: Tensor) -> Coefficients:
    """Each field as [B, 1, 1, 1]."""
    return Coefficients(*table.T[..., None, None, None])


@jit
def load(table: tl.tensor, image: tl.tensor) -> Coefficients:
    row = table + image * 13
    return Coefficients(
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(row + 4),
        tl.load(row + 5),
        tl.load(row + 6),
        tl.load(row + 7),
        tl.load(row + 8),
        tl.load(row + 9),
        tl.load(row + 10),
        tl.load(row + 11),
        tl.load(row + 12),
    )
