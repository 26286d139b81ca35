"""Made-up inputs for an engine's runners, to build, compare, time and warm them."""

import statistics
import time
from itertools import product

import torch
from torch import Tensor

from hoifast_engines import overlap
from hoifast_engines.backends.pytorch import TorchBackend
from hoifast_engines.backends.runners import StaticRunner
from hoifast_engines.engine import Engine
from hoifast_kernels.coefficients import Coefficients

Inputs = tuple[Tensor, ...]
WARM_UPS, REPEATS = 3, 20  # of a step that is timed


def random(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def probes(engine: Engine, size: tuple[int, int] | None = None) -> dict[str, Inputs]:
    """One row of inputs for each runner but SAG's, for an image of (width, height)."""
    networks, device = engine.networks, engine.device
    width, height = size or (networks.native_size,) * 2
    latent_size, timestep = (height // networks.factor, width // networks.factor), torch.tensor([500.0])
    text = random(device, 1, 2, networks.tokens, networks.text_width, seed=1)
    latents = random(device, 1, *latent_size, networks.input_channels)
    pooled = random(device, 1, 2, networks.pooled_width, seed=2) if networks.pooled_width else None
    times, contexts = (
        engine.conditioning.time(timestep),
        engine.conditioning.text(text, pooled, (width, height)),
    )
    inputs: dict[str, Inputs] = {
        "unet": (latents, times, contexts),
        "decoder": (random(device, 1, *latent_size, networks.latent_channels),),
        "encoder": (random(device, 1, height, width, 3).tanh(),),
    }
    if networks.controlnet is not None:
        control = engine.control_conditioning.time(timestep), engine.control_conditioning.text(text[:, 1:])
        hints = random(device, 1, *networks.blank_hint(width, height).shape).to(networks.dtype)
        strengths, chosen = random(device, 1, 2).sigmoid(), random(device, 1, networks.tokens).sigmoid()
        inputs["controlled_unet"] = *inputs["unet"], *control, hints, strengths, chosen
        inputs["object_attention"] = latents, times, contexts[:, 1:], chosen
        inputs["mask_embedding"] = (random(device, 1, height, width, 1).sigmoid(),)
    return inputs


def repeated(inputs: Inputs, rows: int) -> Inputs:
    return tuple(tensor.expand(rows, *tensor.shape[1:]) for tensor in inputs)


def lone_prompts(inputs: Inputs, rows: int) -> Inputs:
    """The U-Net's inputs as they are for degraded latents."""
    latents, times, contexts = inputs
    return repeated((latents, times, contexts[:, :1]), rows)


def warm(engine: Engine, size: tuple[int, int], images: int, *, sag: bool = False) -> None:
    """Builds, compiles and captures all that a batch of up to `images` at (width, height) can call for."""
    if isinstance(engine.backend, TorchBackend):
        return
    inputs = probes(engine, size)
    if sag:
        inputs["salient_unet"] = inputs["unet"]

    def batches(most: int) -> list[int]:
        return [min(1 << power, most) for power in reversed(range((most - 1).bit_length() + 1))]

    for name, row in inputs.items():
        runner = getattr(engine, name)
        calls = [repeated(row, rows) for rows in batches(1 if name in ("decoder", "encoder") else images)]
        if name == "unet" and not engine.networks.inpaints:
            calls += [lone_prompts(row, rows) for rows in batches(2 * images)]
        if isinstance(runner, StaticRunner):
            runner.limit += len(calls)  # so that one size does not push another out
        for call in calls:
            runner(*call)
    if engine.backend.tuner is not None and not engine.networks.inpaints:
        for rows in range(1, min(images, overlap.MOST_ROWS) + 1):
            with engine.guidance_pairs(*repeated(inputs["unet"], rows)):
                pass

    # Triton compiles the update once for each set of inputs that are present.
    (latents,), table = inputs["decoder"], random(engine.device, 1, len(Coefficients._fields))
    pair = torch.stack([latents, latents], 1)
    for degraded, *singles in product((None, pair), *[(None, latents)] * 3):
        engine.ops.guided_update(latents, pair, table, degraded, degraded, *singles)


def step_seconds(engine: Engine) -> float:
    """The median time of a step's U-Net calls: a guidance pair, and for PIBG two degraded latents."""
    samples = []
    with engine.exclusive():
        inputs = probes(engine)
        name = "controlled_unet" if "controlled_unet" in inputs else "unet"
        for _ in range(WARM_UPS + REPEATS):
            began = time.perf_counter()
            if engine.networks.inpaints:
                getattr(engine, name)(*inputs[name])
            else:
                with engine.guidance_pairs(*inputs[name]):
                    engine.unet(*lone_prompts(inputs[name], 2))
            torch.get_device_module(engine.device).synchronize(engine.device)
            samples.append(time.perf_counter() - began)
    return statistics.median(samples[WARM_UPS:])
