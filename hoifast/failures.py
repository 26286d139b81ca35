"""Turns what the engines and torch raise into the failures that hoifast explains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hoifast_engines.errors import EngineError, UnsupportedArchitecture

from .errors import HoifastError, InputError


def explained(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):  # its traceback would hold on to that memory
        return HoifastError("the GPU is out of memory: use a smaller --batch-size or --size")
    if not isinstance(error, UnsupportedArchitecture | EngineError):
        return error
    known = (InputError if isinstance(error, UnsupportedArchitecture) else HoifastError)(str(error))
    known.__cause__ = error
    return known


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, UnsupportedArchitecture, EngineError) as error:
        raise explained(error) from error
