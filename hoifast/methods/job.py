"""Jobs, and the operations that they yield.

A job is a generator that states one image's algorithm. It yields the work that gains from batching, and
`hoifast.runtime.executor` does that work together with other jobs'. Yielding a `SamplingState` samples it to
its end.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL import Image
from torch import Tensor

from hoifast.request import Request
from hoifast.sampling.pipeline_model import OnStep
from hoifast.sampling.state import SamplingState


@dataclass(frozen=True)
class SampleTogether:
    """Samples these states to their end, in one batch. They have one batch key."""

    states: Sequence[SamplingState]

    @property
    def longest(self) -> SamplingState:
        return max(self.states, key=lambda state: state.steps)


@dataclass(frozen=True)
class StepOnce:
    """One step of each of these states, as a batch of their own."""

    states: Sequence[SamplingState]


@dataclass(frozen=True)
class RunPipeline:
    """Is answered with the picture from one call of a diffusers pipeline. No other job moves meanwhile."""

    call: Callable[[OnStep], Image.Image]
    label: str


@dataclass(frozen=True)
class DetectScenes:
    """Is answered with the `Scene` in each of the uint8 [N, 3, H, W] pictures."""

    pictures: Tensor
    request: Request


@dataclass(frozen=True)
class Postprocess:
    """A job may return this: the rest is work for the host alone, which no batch should wait for."""

    finish: Callable[[], object]


T = TypeVar("T")
Operation = SamplingState | SampleTogether | StepOnce | RunPipeline | DetectScenes
Job = Generator[Operation, Any, T]
