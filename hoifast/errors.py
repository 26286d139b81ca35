"""The failures that hoifast explains. Each message is one line with the cause and the remedy."""

from importlib.util import find_spec

from hoifast_engines.errors import ExplainedError
from hoifast_engines.errors import Message as Message
from hoifast_engines.errors import Option as Option
from hoifast_engines.errors import spelled as spelled


class HoifastError(ExplainedError):
    """Something failed for a known reason. The command line exits with 1."""


class InputError(HoifastError, ValueError):
    """The caller's input is refused. The command line exits with 2."""


class DeadlineExceeded(HoifastError, TimeoutError):
    """A request's `timeout` passed before it was done."""


class OutOfMemory(HoifastError):
    """The device has no room for a request, even alone."""


class PipelineClosed(HoifastError):
    """The pipeline was closed before the request was done."""

    def __init__(self, message: str = "the pipeline is closed") -> None:
        super().__init__(message)


class NotFinite(HoifastError):
    """A network gave NaN or infinity, as extreme settings can make it do."""


def counted(number: int, noun: str) -> str:
    """Such as "1 image" or "1,200 categories"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def needs_extra(extra: str, *modules: str) -> None:
    """Refuses if one of `modules`, which `extra` installs, is missing. It imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise HoifastError(f'this needs {", ".join(missing)}: run pip install "hoifast[{extra}]"')


def check_version(stored: object, known: int, what: str) -> None:
    """Refuses `what` if a later release wrote it. A `stored` version that is no number is for the caller."""
    if isinstance(stored, int) and stored > known:
        raise InputError(f"{what} is of format version {stored}: upgrade hoifast to read it")
