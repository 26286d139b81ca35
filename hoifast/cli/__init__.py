"""The `hoifast` command. It only parses and calls, and imports torch only once the input is accepted."""

import os
from typing import Any

import click

from .. import __version__
from ..errors import HoifastError, InputError
from .doctor import doctor
from .engines import engines
from .evaluate import evaluate
from .generate import generate, refine
from .inpaint import inpaint
from .sample import sample
from .serve import serve
from .synthesize import synthesize
from .train import train


class Refusal(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A known failure is one line on stderr. Bad input exits with 2, and anything else with 1."""
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise Refusal(error.format_message()) from None
        except InputError as error:
            raise Refusal(str(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly when the reader of stdout has gone
        except (HoifastError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="hoifast")
def main() -> None:
    """Generate, repair and inpaint pictures of people interacting with things."""
    # Set before torch loads. OpenMP's long spin slows a run many times over on a busy machine, and none at
    # all halves the speed of small networks on an idle one.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


for command in generate, refine, inpaint, train, sample, evaluate, synthesize, serve, engines, doctor:
    main.add_command(command)
