"""Runs the VAE on one picture, even where it overflows fp16 or does not fit in memory."""

import copy
import logging
import math
from itertools import product

import torch
from torch import Tensor

from hoifast_engines.backends.pytorch import Backend
from hoifast_engines.backends.runners import Network, Outputs, Runner
from hoifast_engines.memory import fits, is_out_of_memory
from hoifast_engines.networks.lowering import on_device
from hoifast_engines.networks.vae import VaePart
from hoifast_kernels.operations import REFERENCE

log = logging.getLogger(__name__)

TILE, OVERLAP = 64, 16  # in latent pixels


def wide_dtype(device: torch.device) -> torch.dtype:
    """The fastest precision there that has fp32's range."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float32


def widened(part: VaePart, dtype: torch.dtype) -> VaePart:
    """A copy in which `dtype` replaces fp16."""
    narrow = (buffer for buffer in part.buffers() if buffer.dtype == torch.float16)
    return copy.deepcopy(part, {id(buffer): buffer.to(dtype) for buffer in narrow})


def is_finite(outputs: Outputs) -> bool:
    return all(output.isfinite().all() for output in outputs)


def run(backend: Backend, runner: Runner, part: Network, x: Tensor) -> Outputs:
    """`x` is [1, h, w, C]. Where the back end's `runner` cannot do it, `part` runs in PyTorch."""
    if not isinstance(part, VaePart):  # diffusers' own module has its own tiling and precision
        return runner(x)
    outputs = _whole(runner, part, x, fused=backend.ops is not REFERENCE) or tiled(
        on_device(part, x.device) if backend.compiles else runner, x, *part.scales
    )
    if part.dtype != torch.float16 or is_finite(outputs):
        return outputs
    log.info("The VAE overflowed fp16 on this picture, so it runs again with a wider range.")
    wide = widened(on_device(part, x.device), wide_dtype(x.device))
    return _whole(wide, wide, x, fused=False) or tiled(wide, x, *part.scales)


def _whole(network: Network, part: VaePart, x: Tensor, *, fused: bool) -> Outputs | None:
    """None if it does not fit. It peaks at eight maps of the picture's size: in fp32, unless it is fused."""
    latent_size = [side // part.scales[0] for side in x.shape[1:3]]
    one_map = math.prod(latent_size) * max(part.scales) ** 2 * part.channels
    try:
        if max(latent_size) <= TILE or fits(8 * one_map * (part.dtype.itemsize if fused else 4), x.device):
            return network(x)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    log.info("The VAE does not fit in memory at this size, so it runs in tiles.")
    return None


def tiled(network: Network, x: Tensor, before: int, after: int) -> Outputs:
    """Cross-fades overlapping tiles. A latent pixel's side is `before` in `x` and `after` in the result."""
    height, width = x.shape[1] // before, x.shape[2] // before
    total = x.new_zeros(1, height * after, width * after, 1)
    sums: list[Tensor] = []
    for rows, columns in product(_spans(height), _spans(width)):
        source, target = (
            (slice(None), *(slice(start * scale, stop * scale) for start, stop in (rows, columns)))
            for scale in (before, after)
        )
        outputs = network(x[source].contiguous())
        down, across = (_fade(side, OVERLAP * after, x.device) for side in outputs[0].shape[1:3])
        weight = (down[:, None] * across)[..., None]
        sums = sums or [total.new_zeros(*total.shape[:3], output.shape[-1]) for output in outputs]
        total[target] += weight
        for each, output in zip(sums, outputs, strict=True):
            each[target] += weight * output
    return tuple(each / total for each in sums)


def _spans(side: int) -> list[tuple[int, int]]:
    last = max(0, side - TILE)
    return [(start, min(side, start + TILE)) for start in (*range(0, last, TILE - OVERLAP), last)]


def _fade(side: int, length: int, device: torch.device) -> Tensor:
    """Low at both ends, where a tile sees padding in place of its neighbours."""
    distance = torch.arange(1, side + 1, device=device)
    return torch.minimum(distance, distance.flip(0)).clamp(max=length).float().square()
