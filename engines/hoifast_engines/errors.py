"""Failures with a known cause, and the way in which their messages name an option."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """An option that a message names, by its name in Python. Each interface spells it in its own way."""

    name: str
    value: object = None  # the value that the message suggests, if any

    def __str__(self) -> str:
        return f"`{self.name}`" if self.value is None else f"`{self.name}={self.value!r}`"


Spelling = Callable[[Option], str]


class Message(str):
    """Text that knows which options it names: `Message("give ", Option("mask"))`. It reads as in Python."""

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> "Message":
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.parts


def spelled(text: str | Option, spelling: Spelling) -> str:
    """`text`, with each option that it names as `spelling` has it."""
    if isinstance(text, Message):
        return "".join(spelled(part, spelling) for part in text.parts)
    return spelling(text) if isinstance(text, Option) else text


class ExplainedError(Exception):
    """Its message is one line with the cause and the remedy, given in parts as a `Message` is.

    `field` is the option at fault, if one is. A message that starts with an option blames that one.
    """

    def __init__(self, *parts: str | Option, field: str | None = None) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)
        self.field = field or (parts[0].name if parts and isinstance(parts[0], Option) else None)


class EngineError(ExplainedError, RuntimeError):
    """An engine cannot run this model here."""


class UnsupportedArchitecture(EngineError):
    """A checkpoint uses something that the inference form does not have."""


def one_line(error: BaseException) -> str:
    """A library's message, as the cause within one of ours."""
    return " ".join(str(error).split()).rstrip(".")[:500]
