"""Options that stand for the fields of a settings model."""

from collections.abc import Callable
from typing import Any, get_args

import click
from pydantic import BaseModel

Decorator = Callable[[Any], Any]


def field(model: type[BaseModel], name: str, kind: Any, help: str) -> Decorator:
    """The option for one of `model`'s fields, with that field's default. `kind` is a type or a `Literal`."""
    flag, default = "--" + name.replace("_", "-"), model.model_fields[name].default
    if kind is bool:
        switch = f"{flag}/--no-{flag[2:]}" if default else flag
        return click.option(switch, is_flag=True, default=default, show_default=default, help=help)
    kind = click.Choice(get_args(kind)) if get_args(kind) else kind
    return click.option(flag, type=kind, default=default, show_default=True, help=help)
