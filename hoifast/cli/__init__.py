"""The `hoifast` command. It only parses and calls, and imports torch only once the input is accepted."""

import os
from typing import Any

import click

from hoifast import __version__
from hoifast.cli.doctor import doctor
from hoifast.cli.engines import engines
from hoifast.cli.evaluate import evaluate
from hoifast.cli.generate import generate, refine
from hoifast.cli.inpaint import inpaint
from hoifast.cli.options import flag
from hoifast.cli.sample import sample
from hoifast.cli.serve import serve
from hoifast.cli.synthesize import synthesize
from hoifast.cli.train import train
from hoifast.errors import HoifastError, InputError, spelled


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
            raise Refusal(spelled(error.message, flag)) from None
        except BrokenPipeError:
            raise  # click ends quietly when the reader of stdout has gone
        except HoifastError as error:
            raise click.ClickException(spelled(error.message, flag)) from None
        except OSError as error:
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
