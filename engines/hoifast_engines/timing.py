"""`auto` takes TensorRT only on evidence: a guided step that was timed faster on this model and GPU."""

import logging
import statistics
import time

import torch

from hoifast_engines import cache
from hoifast_engines.engine import Engine
from hoifast_engines.probes import lone_prompts, probes

log = logging.getLogger(__name__)

WARM_UPS, REPEATS = 3, 20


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


def race(engine: Engine, rival: Engine, library: str) -> None:
    """Times both, and keeps the result under the rival's name, which is where `auto` looks."""
    seconds, against = step_seconds(engine), step_seconds(rival)
    result = {"library": library, "seconds": seconds, "against": against}
    cache.obtain(rival.cache_key("timing"), rival.networks.weights.label).remember("timing", result)
    log.info(
        "A guided step takes %.2f ms on %s and %.2f ms on %s, so `auto` takes %s.",
        *(1e3 * seconds, engine.name, 1e3 * against, rival.name),
        engine.name if seconds < against else rival.name,
    )


def winner(rival: Engine) -> str | None:
    """The library whose engine was timed faster than `rival`, if one was."""
    entry = cache.find(rival.cache_key("timing"))
    result = entry and entry.recall("timing")
    return result["library"] if result and result["seconds"] < result["against"] else None
