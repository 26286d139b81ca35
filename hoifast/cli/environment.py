"""Options from environment variables, for commands that run in containers."""

from copy import copy

import click


def from_environment(command: click.Command) -> click.Command:
    """Lets each `--some-option` come from HOIFAST_SOME_OPTION. Commas separate a repeatable one's values."""
    for option in command.params:
        option.envvar = "HOIFAST_" + option.opts[-1].removeprefix("--").replace("-", "_").upper()
        if option.multiple:  # click would split at spaces, which paths may hold
            option.type = copy(option.type)
            option.type.envvar_list_splitter = ","  # type: ignore[misc]
    return command
