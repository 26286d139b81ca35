"""What a job can ask for.

A job is a generator that states one image's algorithm. It yields the work that gains from batching, and
`hoifast.batching` does that work together with other jobs'. Yielding a `Pass` runs it to its end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from hoifast.request import Request
from hoifast.sampling.run import Pass


@dataclass(frozen=True)
class Step:
    """One step of each of these passes, as a batch of their own."""

    passes: Sequence[Pass]


@dataclass(frozen=True)
class Look:
    """Is answered with the `Scene` in a uint8 [3, H, W] picture."""

    picture: Tensor
    request: Request


@dataclass(frozen=True)
class Later:
    """A job may return this: the rest is work for the host alone, which no batch should wait for."""

    finish: Callable[[], object]


Task = Pass | Step | Look
