"""Triton where it is installed. Without it (macOS, CPU builds of torch) the references still import."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

Candidates = dict[str, Callable[..., Any]]  # by name

HAS_TRITON = find_spec("triton") is not None

if HAS_TRITON:
    import triton
    import triton.language as tl
else:
    tl = None


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function) if HAS_TRITON else function


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << (n - 1).bit_length()
