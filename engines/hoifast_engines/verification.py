"""Before an engine is used, it is compared with `torch` on the user's own model and device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from hoifast_engines import autoencoder, cache
from hoifast_engines.backends.runners import Network, Outputs, Runner
from hoifast_engines.engine import Engine
from hoifast_engines.errors import EngineError, Option, one_line
from hoifast_engines.graph_spec import GraphSpec, Profile
from hoifast_engines.probes import lone_prompts, probes, random
from hoifast_kernels.coefficients import Coefficients

# Relative L2 error. Both sides round (in fp32, to TF32), and a wrong kernel is off by far more.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# TensorRT may also accumulate in fp16. An emulation of that put SD 1.5's VAE encoder at 8.7e-3.
GRAPH_TOLERANCE = {("trt", torch.float16): 3e-2}
Errors = dict[str, float]


def _error(actual: Tensor, expected: Tensor) -> float:
    """0 where the reference itself overflows: then the model is at fault, and its first use will say so."""
    expected = expected.float().cpu()
    if not expected.isfinite().all():
        return 0.0
    return float((actual.float().cpu() - expected).norm() / expected.norm().clamp(min=1e-30))


def _judge(engine: str, errors: Errors, limits: Mapping[str, float]) -> Errors:
    if wrong := [
        f"{part} by {error:.1e}, over {limits[part]:.0e}"
        for part, error in errors.items()
        if not error <= limits[part]
    ]:
        raise EngineError(
            f"the {engine} engine differs from the torch engine on this model and device "
            f"({'; '.join(wrong)}). Use ",
            Option("engine", "torch"),
            " or another ",
            Option("dtype"),
        )
    return errors


def compare(engine: str, results: Mapping[str, tuple[Outputs, Outputs]], dtype: torch.dtype) -> Errors:
    """`results` has each part's actual and expected outputs. Returns its largest error, or raises."""
    errors = {  # unlike Python's `max`, torch's keeps a NaN
        part: float(torch.tensor([_error(*pair) for pair in zip(*both, strict=True)]).max())
        for part, both in results.items()
    }
    limit = GRAPH_TOLERANCE.get((engine, dtype), TOLERANCE[dtype])
    return _judge(engine, errors, dict.fromkeys(errors, limit))


def _results(engine: Engine, *, with_networks: bool) -> Iterator[tuple[str, Tensor]]:
    ops, device, inputs = engine.ops, engine.device, probes(engine)
    size, factor, (latents,) = engine.networks.native_size, engine.networks.factor, inputs["decoder"]
    if with_networks:
        yield "U-Net", engine.unet(*inputs["unet"])[0]
        first, *rest = lone_prompts(inputs["unet"], 2)  # as degraded latents come, which differ
        yield "U-Net with lone prompts", engine.unet(torch.stack([first[0], first[1].flip(0)]), *rest)[0]
        side = autoencoder.TILE  # a whole picture may not fit
        yield "VAE decoder", engine.decoder(latents[:, :side, :side])[0]
        yield "VAE encoder", engine.encoder(inputs["encoder"][0][:, : side * factor, : side * factor])[0]
        for name in inputs.keys() & {"controlled_unet", "object_attention", "mask_embedding"}:
            for index, output in enumerate(getattr(engine, name)(*inputs[name])):
                yield f"output {index} of the {name.replace('_', ' ')}", output
    if engine.networks.controlnet is not None:
        maps, holes = random(device, 1, 1, *latents.shape[1:3]).exp(), random(device, 1, size, size) > -1
        yield "object mask", ops.object_mask(maps, holes)

    points = (random(device, 2, 3, 3).sigmoid() * size).round()
    variances, thresholds = points.new_full((2,), size**2 / 100), torch.linspace(0, 1, 1000).expand(2, -1)
    # Over many thresholds a pixel's masks add up to its map, so one that rounding flips does not count.
    masks = ops.attention_masks(points, variances, thresholds.to(device), size, size, factor)
    yield "attention masks", masks.sum(1)
    masks = random(device, 1, 2, *latents.shape[1:3]) > 0
    outputs = random(device, 1, 2, *latents.shape[1:], seed=2)
    table = 1 + random(device, 1, len(Coefficients._fields)).abs()
    degraded = ops.degrade(latents, outputs, masks, table, 4)
    yield "degraded latents", degraded
    yield "guided update", ops.guided_update(latents, outputs, table, degraded, outputs.flip(1))[0]


def verify(engine: Engine, reference: Engine) -> Errors:
    """Returns each part's error, or raises with the figures. A pass of the networks is stored in the cache.

    The guidance kernels take milliseconds, and are compared at every start. That also finds a machine where
    Triton cannot run although the cache has a pass, such as a container with no C compiler.
    Compiled networks are left out: each has a `GraphCheck`, so that none is built only to be compared.
    """
    cache_key, networks = engine.cache_key("kernels"), engine.networks
    verdict = (entry := cache.find(cache_key)) and entry.recall("verdict")
    if verdict and engine.ops is reference.ops:
        return verdict
    with_networks = not (verdict or engine.backend.compiles)
    try:
        with reference.exclusive():
            expected = {part: value.cpu() for part, value in _results(reference, with_networks=with_networks)}
        with engine.exclusive():
            results = _results(engine, with_networks=with_networks)
            errors = {part: _error(value, expected[part]) for part, value in results}
    except Exception as error:  # Triton, the C compiler that it calls, and cuDNN share no narrower base
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise EngineError(
            f"the {engine.name} engine failed here ({cause}). Use ", Option("engine", "torch")
        ) from error
    limits = {part: TOLERANCE[networks.vae_dtype if "VAE" in part else networks.dtype] for part in errors}
    _judge(engine.name, errors, limits)
    if verdict:
        return verdict
    with suppress(EngineError):  # with a cache that cannot be written, all is compared at every start
        cache.obtain(cache_key, networks.weights.label).remember("verdict", errors)
    return errors


class GraphCheck:
    """What a compiled graph should give in each of its profiles, on inputs near those of a real call."""

    def __init__(self, reference: Network, spec: GraphSpec, examples: Sequence[Tensor]) -> None:
        self.spec, self.title, self.profiles = spec, spec.title(examples), spec.profiles(examples)
        largest = self.profiles[-1]
        # Noise makes every row and prompt different, so that a graph which mixes them up fails.
        self.inputs = [
            ((row[:1] if index in spec.prompted else row) + 0.25 * random(row.device, *shape)).to(row.dtype)
            for index, (row, shape) in enumerate(zip(examples, largest, strict=True))
        ]
        self.expected: dict[Profile, Outputs] = {}  # by the shapes of a row
        for profile in self.profiles:
            if profile[0][0] == largest[0][0]:
                rows = zip(*(tensor.split(1) for tensor in self._inputs(profile)), strict=True)
                parts = zip(*(reference(*row) for row in rows), strict=True)
                self.expected[_of_a_row(profile)] = tuple(torch.cat(part).cpu() for part in parts)

    def check(self, runner: Runner, engine: str) -> Errors:
        results = {}
        for profile in reversed(self.profiles):  # the largest first, so that scratch memory grows once
            rows = profile[0][0]
            actual = runner(*self._inputs(profile))
            expected = tuple(output[:rows] for output in self.expected[_of_a_row(profile)])
            batch = "x".join(map(str, [rows, *(profile[index][1] for index in self.spec.prompted[:1])]))
            results[f"{self.title}, batch {batch},"] = actual, expected
        return compare(engine, results, self.spec.dtype)

    def _inputs(self, profile: Profile) -> list[Tensor]:
        return [tensor[tuple(map(slice, shape))] for tensor, shape in zip(self.inputs, profile, strict=True)]


def _of_a_row(profile: Profile) -> Profile:
    return tuple(shape[1:] for shape in profile)
