"""What the denoising loop asks of a network. `UNet` and `UnloweredUNet` are the two that answer."""

from typing import Protocol

from torch import Tensor


class Conditioner(Protocol):
    """Prepares whatever does not depend on the latent. Only its own denoiser reads the results."""

    def time(self, timesteps: Tensor, guidance_scale: float = 1.0) -> Tensor:
        """[steps] to `times` [steps, T]. Only a guidance-distilled model reads the scale."""

    def text(self, tokens: Tensor, pooled: Tensor | None = None, size: tuple[int, int] = (0, 0)) -> Tensor:
        """A text encoder's [..., tokens, width] to `contexts` [..., rows, D], for an image of `size`."""


class Denoiser(Protocol):
    """Latents can share a call if they have one shape, and their contexts do too."""

    @property
    def conditioning(self) -> Conditioner: ...

    def __call__(self, latents: Tensor, times: Tensor, contexts: Tensor) -> tuple[Tensor]:
        """[N, h, w, C], [N, T] and K prompts for each, [N, K, rows, D], to fp32 [N, K, h, w, 4]."""
