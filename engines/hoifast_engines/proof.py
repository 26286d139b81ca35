"""Before an engine is used, it is compared with `torch` on the user's own model and device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hoifast_kernels.coefficients import Coefficients

from .engine import Engine
from .errors import EngineError

# Relative L2 error. Both sides round (in fp32, to TF32), and a wrong kernel is off by far more.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def _probe(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    networks, ops = engine.networks, engine.ops
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(engine.device)

    size, factor = networks.native_size, networks.factor
    cells = size // factor
    times = engine.conditioning.time(torch.tensor([500.0]))
    contexts = engine.conditioning.text(random(1, 2, 77, networks.text_width))
    yield "U-Net", engine.unet(random(1, cells, cells, networks.input_channels), times, contexts)[0]
    latents = random(1, cells, cells, networks.latent_channels)
    yield "VAE", engine.decoder(latents)[0]

    points = (random(2, 3, 3).sigmoid() * size).round()
    variances, thresholds = points.new_full((2,), size**2 / 100), points.new_full((2, 1), 0.3)
    masks = ops.attention_masks(points, variances, thresholds, size, size, factor).transpose(0, 1)
    yield "attention masks", masks.float()
    outputs, table = random(1, 2, *latents.shape[1:]), 1 + random(1, len(Coefficients._fields)).abs()
    degraded = ops.degrade(latents, outputs, masks, table, 4)
    yield "degraded latents", degraded
    yield "guided update", ops.guided_update(latents, outputs, table, degraded, outputs.flip(1))[0]


def prove(engine: Engine, reference: Engine) -> dict[str, float]:
    """Returns each part's error, or raises with the figures."""
    with reference.turn():
        expected = {part: value.cpu() for part, value in _probe(reference)}
    with engine.turn():
        errors = {
            part: float((value.cpu() - expected[part]).norm() / expected[part].norm())
            for part, value in _probe(engine)
        }
    limit = TOLERANCE[engine.networks.dtype]
    if wrong := [f"{part} by {error:.1e}" for part, error in errors.items() if not error <= limit]:
        raise EngineError(
            f"the {engine.name} engine differs from the torch engine on this model and device "
            f"({', '.join(wrong)}; the limit is {limit:.0e}). Use --engine torch or another --dtype"
        )
    return errors
