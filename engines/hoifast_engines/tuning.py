"""Lets the GPU choose among an operation's candidates, once for each shape and precision.

The choices are stored, so that every later process runs the same kernels and a seed repeats. Where none is
stored and tuning is off, the default runs and nothing is timed.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypedDict

import torch
from filelock import FileLock
from torch import Tensor

from hoifast_engines import cache
from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.errors import EngineError, one_line
from hoifast_engines.graph_spec import device_key
from hoifast_kernels import operations
from hoifast_kernels.operations import TUNABLE, Operations

log = logging.getLogger(__name__)

DEFAULT = "default"
MARGIN = 0.03  # a candidate has to beat the default by this much, which is beyond the timer's noise
# The largest error of any element, over the largest element. A norm would hide a few wrong ones among many.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Call = Callable[[], Tensor]


class Choice(TypedDict):
    winner: str
    microseconds: dict[str, float]  # of each candidate that passed
    rejected: dict[str, str]  # why each of the others failed


def microseconds(call: Callable[[], object], milliseconds: int = 10) -> float:
    """The GPU's median time over `milliseconds` of calls, with a cold L2 cache as in a network."""
    from triton.testing import do_bench

    return 1e3 * do_bench(call, warmup=2, rep=milliseconds, return_mode="median")


def kernel_microseconds(call: Call) -> float:
    """In a CUDA graph, as it will run, so that the host's time to launch it does not count."""
    return microseconds(GraphCapturer()(lambda: (call(),)))


def contest(
    calls: Mapping[str, Call], expected: Tensor, tolerance: float, timer: Callable[[Call], float]
) -> Choice:
    """The fastest of the calls that run, give `expected`, and give the same bits again."""
    times, rejected = {}, {}
    for name, call in calls.items():
        try:
            actual = call()
            error = float((actual - expected).abs().max() / expected.abs().max())
            if not error <= tolerance:
                rejected[name] = f"it is wrong by {error:.1e}"
            elif not torch.equal(actual, call()):
                rejected[name] = "its results do not repeat"
            else:
                times[name] = round(timer(call), 2)
        except torch.OutOfMemoryError:
            raise  # which says nothing about the candidate, so no verdict is stored
        except Exception as failure:  # Triton's compiler and cuDNN share no narrower base
            rejected[name] = f"{type(failure).__name__}: {one_line(failure)}"
    handicapped = {name: time * (1 - MARGIN * (name == DEFAULT)) for name, time in times.items()}
    winner = min(handicapped, key=handicapped.__getitem__, default=DEFAULT)
    return Choice(winner=winner, microseconds=times, rejected=rejected)


def signature(name: str, *arguments: object) -> str:
    """Such as "layer_norm(float16[2, 4096, 320], float32[320], 1e-05)"."""
    described = (
        f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}"
        if isinstance(each, Tensor)
        else str(each)
        for each in arguments
    )
    return f"{name}({', '.join(described)})"


def noise_like(*arguments: Any) -> list[Any]:
    """With seeded noise, in the same strides, for each tensor.

    Real inputs would make a poor check: a warm-up's rows are alike, and a request's may be NaN.
    """
    generator = torch.Generator(arguments[0].device).manual_seed(0)

    def noise(x: Tensor) -> Tensor:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return torch.randn(extent, generator=generator, dtype=x.dtype, device=x.device).as_strided(
            x.shape, x.stride()
        )

    return [noise(each) if isinstance(each, Tensor) else each for each in arguments]


def _operation_contest(
    functions: Mapping[str, Callable[..., Tensor]], reference: Callable[..., Tensor], *arguments: Any
) -> Choice:
    noise = noise_like(*arguments)
    expected = reference(*(each.float() if isinstance(each, Tensor) else each for each in noise))
    calls = {name: partial(function, *noise) for name, function in functions.items()}
    return contest(calls, expected, TOLERANCE[arguments[0].dtype], kernel_microseconds)


class Tuner:
    """The choices of one model of GPU. They hold for every checkpoint, until a library is upgraded."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.enabled = device, False
        self.untuned_calls = 0  # that took the default because no choice was stored
        self._announced = False

    @cached_property
    def choices(self) -> dict[str, Choice]:
        entry = cache.find(self._cache_key())
        return (entry and entry.recall("choices")) or {}

    def operations(self) -> Operations:
        """The fused operations, each of which calls its winner."""
        fused = operations.fused(self.device)
        tuned: dict[str, Any] = {name: partial(self._call, name, getattr(fused, name)) for name in TUNABLE}
        return replace(fused, **tuned)

    @contextmanager
    def tuning(self) -> Iterator[None]:
        before, self.enabled = self.enabled, True
        try:
            yield
        finally:
            self.enabled = before

    def choose(self, key: str, decide: Callable[[], Choice]) -> str:
        """The winner's name. If none is stored and tuning is on, `decide` finds it."""
        if key not in self.choices:
            if not self.enabled:
                self.untuned_calls += 1
                return DEFAULT
            self._tune(key, decide)
        return self.choices[key]["winner"]

    def _call(self, name: str, default: Callable[..., Tensor], *arguments: Any) -> Tensor:
        module = TUNABLE[name]
        if not (others := module.candidates(*arguments)):
            return default(*arguments)
        functions = {DEFAULT: default, **others}
        decide = partial(_operation_contest, functions, module.reference, *arguments)
        return functions[self.choose(signature(name, *arguments), decide)](*arguments)

    def _tune(self, key: str, decide: Callable[[], Choice]) -> None:
        with self._shared():
            if key in self.choices:
                return
            if not self._announced:
                log.info("Choosing the fastest kernels for this GPU, once. That may take minutes.")
                self._announced = True
            choice = self.choices[key] = decide()
        for name, cause in choice["rejected"].items():
            log.debug("The candidate %s for %s is rejected: %s.", name, key, cause)

    @contextmanager
    def _shared(self) -> Iterator[None]:
        """Processes take turns and read each other's choices, so a job's workers end with the same ones."""
        entry = None
        with ExitStack() as stack:
            with suppress(EngineError, OSError):  # if the cache cannot be written, they last for this process
                entry = cache.obtain(self._cache_key(), "any model")
                stack.enter_context(FileLock(entry.folder / "choices.lock", is_singleton=True))
                self.choices.update(entry.recall("choices") or {})
            yield
            if entry is not None:
                entry.remember("choices", self.choices)

    def _cache_key(self) -> cache.CacheKey:
        return device_key("triton", self.device, network="kernel choices")
