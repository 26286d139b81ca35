"""The folder that `hoifast fetch` fills. While HOIFAST_MODELS names one, nothing is downloaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from hoifast.errors import HoifastError
from hoifast.files import absolute

VARIABLE = "HOIFAST_MODELS"

_filling: ContextVar[Path | None] = ContextVar("filling", default=None)


def models_dir() -> Path | None:
    """None where each library's usual cache is used."""
    named = os.environ.get(VARIABLE)
    return _filling.get() or (absolute(named) if named else None)


def is_filling() -> bool:
    return _filling.get() is not None


def check_may_download(what: str) -> None:
    if (folder := models_dir()) and not is_filling():
        raise HoifastError(
            f"{what} is not in {folder}: run `hoifast fetch` with the same options, or unset {VARIABLE}"
        )


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """This thread's downloads go to `folder`."""
    token = _filling.set(folder)
    try:
        yield
    finally:
        _filling.reset(token)
