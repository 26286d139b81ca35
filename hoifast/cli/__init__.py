"""The `hoifast` command. It only parses and calls, and imports torch only once the input is accepted."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from hoifast import __version__
from hoifast.cli.doctor import doctor
from hoifast.cli.engines import engines
from hoifast.cli.evaluate import evaluate
from hoifast.cli.fetch import fetch
from hoifast.cli.generate import generate
from hoifast.cli.inpaint import inpaint
from hoifast.cli.options import flag
from hoifast.cli.refine import refine
from hoifast.cli.review import review
from hoifast.cli.sample import sample
from hoifast.cli.serve import serve
from hoifast.cli.synthesize import synthesize
from hoifast.cli.train import train
from hoifast.errors import HoifastError, InputError, spelled
from hoifast.files import with_remedy

PICTURE_COMMANDS = generate, refine, review, inpaint
OTHER_COMMANDS = train, sample, evaluate, synthesize, serve, fetch, engines, doctor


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
            raise click.ClickException(with_remedy(error, str(error))) from None


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """A job scheduler's SIGTERM and a closed terminal's SIGHUP stop a command as Ctrl-C does."""
    numbers = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    handled = [each for each in numbers if signal.getsignal(each) == signal.SIG_DFL]  # `nohup` ignores one

    def interrupt(*_: object) -> None:
        for number in handled:  # they often come twice, and the second would cut the cleaning up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in handled:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


@click.group(
    cls=Commands,
    commands=[*PICTURE_COMMANDS, *OTHER_COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="hoifast")
@click.pass_context
def main(context: click.Context) -> None:
    """Generate, repair and inpaint pictures of people interacting with things."""
    # Set before torch loads. OpenMP's long spin slows a run many times over on a busy machine, and none at
    # all halves the speed of small networks on an idle one.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    context.with_resource(_signals_as_interrupts())
