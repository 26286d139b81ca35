"""`hoifast fetch`."""

from typing import Any, get_args

import click

from hoifast.cli.serve import from_environment, served_model, served_options
from hoifast.files import absolute
from hoifast.loading.offline import VARIABLE
from hoifast.loading.spec import ModelSpec
from hoifast.presets import PartName
from hoifast.request import TaskName


@click.argument("folder", metavar="DIR", envvar=VARIABLE)
@from_environment
@click.command(short_help="Download all that a configuration needs, to start offline.")
@served_options
def fetch(folder: str, tasks: tuple[TaskName, ...], parts: tuple[PartName, ...], **options: Any) -> None:
    """Download into DIR the checkpoints, safety checker, detector and pose models that these options need.

    With HOIFAST_MODELS=DIR, generate, refine, inpaint and serve read them from there and download nothing.
    The options are those of serve, and come from the environment too. --dtype fp16 takes the smaller files.
    """
    spec = ModelSpec.of(**served_model(options, tasks))
    from hoifast.runtime import fetching

    for name in fetching.fetch(absolute(folder), spec, tasks or get_args(TaskName), parts):
        click.echo(name)
    click.echo(f"Set {VARIABLE}={absolute(folder)} to use them.", err=True)
