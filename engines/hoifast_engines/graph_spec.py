"""What a back end that compiles has to know about a network, beyond its code."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from hoifast_engines.cache import CacheKey
from hoifast_engines.digests import Weights, software

Profile = tuple[tuple[int, ...], ...]  # one shape for each input
PROMPTS = (1, 2)  # for each latent: a lone prompt, or a guidance pair
BATCH_LATENT_PIXELS = 8 * 64 * 64  # in a batch: eight 512×512 images fill a large GPU


@dataclass(frozen=True)
class GraphSpec:
    name: str  # tells apart the networks that are made from the same `weights`
    weights: Weights
    dtype: torch.dtype
    buckets: tuple[int, ...] = (1,)  # the numbers of rows to compile for
    prompted: tuple[int, ...] = ()  # the inputs that are [rows, prompts, ...]
    pixels: int | None = None  # an image's side over the first input's, if that is [rows, h, w, channels]
    latent_pixels: float = 1  # to a pixel of that input
    upcast_attention: bool = False  # its logits may overflow fp16

    def at_size_of(self, examples: Sequence[Tensor], most_pixels: int = BATCH_LATENT_PIXELS) -> Self:
        """Without the batches that are too large there. Two rows stay: an image's degraded latents."""
        area = 1 if self.pixels is None else examples[0].shape[:2].numel() * self.latent_pixels
        return replace(self, buckets=tuple(n for n in self.buckets if n <= 2 or n * area <= most_pixels))

    def shapes(self, examples: Sequence[Tensor], rows: int, prompts: int) -> Profile:
        """`examples` has one row of each input."""
        return tuple(
            (rows, prompts, *row.shape[1:]) if index in self.prompted else (rows, *row.shape)
            for index, row in enumerate(examples)
        )

    def profiles(self, examples: Sequence[Tensor]) -> list[Profile]:
        """Every set of shapes that is compiled. The last is the largest."""
        counts = PROMPTS if self.prompted else PROMPTS[:1]
        return [self.shapes(examples, rows, prompts) for rows in self.buckets for prompts in counts]

    def title(self, examples: Sequence[Tensor]) -> str:
        if self.pixels is None:
            return self.name
        height, width = examples[0].shape[:2]
        return f"{self.name} at {width * self.pixels}x{height * self.pixels}"


def device_key(engine: str, device: torch.device, **more: Any) -> CacheKey:
    """For what holds on this hardware and software, whatever the model."""
    hardware, cuda = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}", None
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        cuda = torch.cuda.get_device_capability(device), torch.version.cuda, torch.backends.cudnn.version()
    return {"engine": engine, "device": hardware, "cuda": cuda, "software": software(), **more}


def cache_key(
    engine: str, weights: Weights, dtype: torch.dtype, device: torch.device, **more: Any
) -> CacheKey:
    """All that decides what an engine computes. If any of it changes, it is built and verified anew."""
    return device_key(engine, device, weights=weights.digest, dtype=str(dtype).removeprefix("torch."), **more)
