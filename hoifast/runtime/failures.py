"""Turns what the engines and torch raise into the failures that hoifast explains."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from hoifast.errors import HoifastError, InputError, Option, OutOfMemory
from hoifast_engines.errors import EngineError, UnsupportedArchitecture
from hoifast_engines.memory import is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")
SAMPLING_REMEDY = "close other programs, or use smaller images or a smaller ", Option("batch_size")


class GuardedFuture(Future[T]):
    """A plain future logs a callback's `Exception`, but lets `SystemExit` end the thread that settles it."""

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        def guarded(future: Future[T]) -> None:
            try:
                fn(future)
            except BaseException:
                log.exception("A future's callback failed.")

        super().add_done_callback(fn if self.done() else guarded)  # if it is done, the caller runs it


def explained(error: BaseException, remedy: Sequence[str | Option] = ()) -> BaseException:
    """`remedy` is for a lack of memory."""
    if is_out_of_memory(error):
        return OutOfMemory("the GPU is out of memory: ", *(remedy or SAMPLING_REMEDY))
    if not isinstance(error, EngineError):
        return error
    known = (InputError if isinstance(error, UnsupportedArchitecture) else HoifastError)(
        error.message, field=error.field
    )
    known.__cause__ = error
    return known


def detached(error: BaseException) -> BaseException:
    """With its traceback as text. The frames would keep a job's tensors and the engine alive."""
    if not isinstance(error, HoifastError) and error.__traceback__ is not None:
        error.add_note("On the pipeline's thread:\n" + "".join(traceback.format_exception(error)).rstrip())
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


@contextmanager
def explained_failures(*remedy: str | Option) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (known := explained(error, remedy)) is error:
            raise
        raise known from error
