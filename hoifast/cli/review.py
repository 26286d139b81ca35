"""`hoifast review`."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from hoifast.cli import options as shared
from hoifast.cli.repeat import with_stored_model
from hoifast.cli.run import load_pipeline
from hoifast.errors import InputError, needs_extra
from hoifast.files import absolute
from hoifast.loading.source import Lora
from hoifast.server import MODULES


@click.command(short_help="Look through a folder that refine wrote, and choose among the candidates.")
@click.argument("folder")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="To listen on.  [default: a free one]")
@click.option("--open/--no-open", "opens", default=True, help="Open the page in a browser.  [default: on]")
@shared.model_options
def review(folder: str, port: int, opens: bool, **options: Any) -> None:
    """Show the results in FOLDER on a page that only this machine can reach, until Ctrl-C.

    The run's model loads when you first ask for a repaint. Options that you give replace the run's.
    """
    needs_extra("serve", *MODULES)
    from hoifast.cli.console import display
    from hoifast.review.session import Review
    from hoifast.server.review import build
    from hoifast.server.running import listen, serving

    source_of = click.get_current_context().get_parameter_source
    given = {name: each for name, each in options.items() if source_of(name) != ParameterSource.DEFAULT}
    loaded: dict[str, Any] = {}
    models = ExitStack()

    def load(run: Any, settings: Any, file: Path) -> Any:
        """One model at a time."""
        if run is None:
            wanted = with_stored_model(settings.request, given, file.name)
        else:
            loras = given.get("loras") or [Lora(*each) for each in run.models["loras"]]
            wanted = run.models | given | {"loras": loras}
        if repr(wanted) not in loaded:
            loaded.clear()
            models.close()
            loaded[repr(wanted)] = models.enter_context(load_pipeline(**wanted | {"task": "generate"}))
        return loaded[repr(wanted)]

    session = Review(absolute(folder), load)
    if not (count := len(session.pictures())):
        raise InputError(f"{folder} holds no results of `hoifast refine`: give the folder that its -o named")
    listener = listen("127.0.0.1", port, has_key=False)
    with display(0) as shown, listener, serving(build(session, shared.flag), listener) as url, models:
        shown.bars.stop()
        shown.say(f"Pictures to review: {count}. Each choice is saved when it is made. Ctrl-C stops.")
        shown.deliver(url)
        with suppress(KeyboardInterrupt):
            if opens:
                click.launch(url)
            while True:
                time.sleep(60)
