"""Guidance terms from outside the package: what one is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hoifast.perception.scene import Scene


@dataclass(frozen=True)
class Step:
    """One image at one denoising step. Tensors are fp32 [h, w, C] on the device, and must not be changed."""

    index: int  # 0 is the noisiest
    timestep: float
    signal: float  # latent = signal·x₀ + noise·ε
    noise: float
    latent: Tensor
    unconditional: Tensor  # the predictions of ε, also where the model itself predicts v
    conditional: Tensor
    predict: Callable[[Tensor, bool], Tensor]  # ε at another latent: with the prompt if True, else without


Term = Callable[[Step], Tensor | None]  # what to add to the guided ε. A step that fails may be taken again
# Makes a guided round's term, from what was found in the last image and from PIBG's masks [steps, 2, h, w].
Guide = Callable[[Scene, Tensor], Term]
