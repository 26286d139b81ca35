"""diffusers' own modules behind the interfaces of the lowered ones, for those that cannot be lowered.

These are no `nn.Module`s, so nothing that moves, compiles or captures networks takes hold of them.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from hoifast_engines.networks.conditioning import (
    SIZE_IDS,
    guidance_features,
    pooled_width,
    size_ids,
    with_extra_row,
)


class RawConditioning:
    """`times` are the timestep and any guidance features; `contexts` the tokens, then SDXL's other inputs."""

    def __init__(self, device: torch.device, guidance_width: int | None) -> None:
        self.device, self.guidance_width = device, guidance_width

    def time(self, timesteps: Tensor, guidance_scale: float = 1.0) -> Tensor:
        columns = [timesteps[:, None]]
        if self.guidance_width:
            columns.append(guidance_features(guidance_scale, self.guidance_width).expand(len(timesteps), -1))
        return torch.cat(columns, 1).to(self.device, torch.float32)

    def text(self, tokens: Tensor, pooled: Tensor | None = None, size: tuple[int, int] = (0, 0)) -> Tensor:
        tokens = tokens.to(self.device, torch.float32)
        if pooled is None:
            return tokens
        sizes = size_ids(size).to(tokens).expand(*pooled.shape[:-1], -1)
        return with_extra_row(tokens, torch.cat([pooled.to(tokens), sizes], -1))


class UnloweredUNet:
    def __init__(self, unet: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.unet, self.dtype, self.pooled_width = unet, dtype, pooled_width(unet.config)
        self.conditioning = RawConditioning(device, unet.config.time_cond_proj_dim)

    def __call__(self, latents: Tensor, times: Tensor, contexts: Tensor) -> tuple[Tensor]:
        rows = contexts.shape[:2]
        latents, times = (each.repeat_interleave(rows[1], 0) for each in (latents, times))
        tokens, added = contexts.flatten(0, 1).to(self.dtype), None
        if width := self.pooled_width:
            tokens, last = tokens[:, :-1], tokens[:, -1]
            added = {"text_embeds": last[:, :width], "time_ids": last[:, width : width + SIZE_IDS]}
        (outputs,) = self.unet(
            latents.permute(0, 3, 1, 2).to(self.dtype),
            times[:, 0],
            tokens,
            timestep_cond=times[:, 1:].to(self.dtype) if times.shape[1] > 1 else None,
            added_cond_kwargs=added,
            return_dict=False,
        )
        return (outputs.permute(0, 2, 3, 1).float().contiguous().unflatten(0, rows),)


class UnloweredVae:
    """`decode` and `encode` are as the lowered `Decoder` and `Encoder`."""

    def __init__(self, vae: Any, *, upcast: bool) -> None:
        self.vae = copy.deepcopy(vae).float() if upcast else vae
        self.scale = vae.config.scaling_factor

    def decode(self, latents: Tensor) -> tuple[Tensor]:
        pictures = self.vae.decode((latents / self.scale).permute(0, 3, 1, 2).to(self.vae.dtype)).sample
        return (pictures.permute(0, 2, 3, 1).float(),)

    def encode(self, pictures: Tensor) -> tuple[Tensor, ...]:
        encoded = self.vae.encode(pictures.permute(0, 3, 1, 2).to(self.vae.dtype))
        if hasattr(encoded, "latent_dist"):
            parts = encoded.latent_dist.mean, encoded.latent_dist.std
        else:  # a tiny autoencoder is deterministic
            parts = encoded.latents, torch.zeros_like(encoded.latents)
        return tuple(self.scale * part.permute(0, 2, 3, 1).float().contiguous() for part in parts)
