"""`hoifast serve`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import click

from hoifast.cli import options as shared
from hoifast.errors import InputError, needs_extra
from hoifast.loading.spec import SET_NAME
from hoifast.presets import PartName
from hoifast.request import TaskName, checked_sizes
from hoifast.server import MODULES
from hoifast.server.limits import Limits

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

KEY_VARIABLE = "HOIFAST_API_KEY"
PORT = 8000


def from_environment(command: click.Command) -> click.Command:
    """Lets each `--some-option` come from HOIFAST_SOME_OPTION. Commas separate a repeatable one's values."""
    for option in command.params:
        option.envvar = "HOIFAST_" + option.opts[-1].removeprefix("--").replace("-", "_").upper()
        if option.multiple:  # click would split at spaces, which paths may hold
            option.type = copy(option.type)
            option.type.envvar_list_splitter = ","  # type: ignore[misc]
    return command


def _limit_options(command: Any) -> Any:
    for limit in reversed(fields(Limits)):
        name = f"--{limit.name.replace('_', '-')}"
        command = click.option(
            name, default=limit.default, show_default=True, help=limit.metadata["description"]
        )(command)
    return command


def _parse_sizes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
    sizes: list[Any] = [shared.parse_size(context, option, text) for text in texts]
    return checked_sizes(sizes)


def _parse_lora_sets(context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> Any:
    if context.get_parameter_source("lora_sets") is click.core.ParameterSource.ENVIRONMENT:
        texts = tuple(re.split(rf",(?={SET_NAME.pattern}=)", ",".join(texts)))  # click split it at each comma
    sets = {name: paths.split(",") for name, _, paths in (text.partition("=") for text in texts)}
    if len(sets) < len(texts) or not all(map(all, sets.values())):
        raise InputError("give --lora-set once for each name, as NAME=PATH[:SCALE][,PATH...]")
    return sets


class _Port(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Kubernetes sets HOIFAST_PORT=tcp://10.0.0.1:80 in every pod beside a Service named hoifast."""
        return PORT if str(value).startswith("tcp://") else super().convert(value, param, ctx)


served_options: Callable[[Any], Any] = shared.together(
    click.option(
        "--task",
        "tasks",
        type=click.Choice(get_args(TaskName)),
        multiple=True,
        help="What to offer. Repeatable.  [default: all]",
    ),
    click.option(
        "--part",
        "parts",
        type=click.Choice(get_args(PartName)[1:]),
        multiple=True,
        help="Load this pose model too, so that requests may use it. Repeatable.",
    ),
    shared.model_options,
    click.option(
        "--inpaint-model",
        metavar="ID|DIR|FILE|mini",
        help="For edits.  [default: --model; with an adapter, Stable Diffusion 2 inpainting]",
    ),
    shared.adapter_options,
)


def served_model(options: dict[str, Any], tasks: Collection[str]) -> dict[str, Any]:
    """Moves the arguments of `Pipeline.load` out of `options`."""
    model = shared.take(options, (*shared.MODEL_OPTIONS, "batch_size"))
    if set(tasks) == {"inpaint"}:  # then there is one checkpoint, and either option may name it
        model |= {"task": "inpaint", "model": model.pop("inpaint_model", model.get("model"))}
    return model


@from_environment
@click.command(short_help="Serve OpenAI's image API, and a page for people.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs an API key.")
@click.option("--port", type=_Port(0, 65535), default=PORT, show_default=True, help="0 is any.")
@click.option("--api-key-file", metavar="FILE", help=f"Holds the key.  [default: the key in ${KEY_VARIABLE}]")
@click.option(
    "--size",
    "sizes",
    metavar="WxH",
    multiple=True,
    callback=_parse_sizes,
    help="A size to warm up besides the model's own; trt and onnx serve no other. Repeatable.",
)
@click.option(
    "--lora-set",
    "lora_sets",
    metavar="NAME=PATH[:SCALE][,PATH...]",
    multiple=True,
    callback=_parse_lora_sets,
    help="LoRAs that a request chooses by this name, as its `model`. Repeatable.",
)
@shared.choice("--log-format", Literal["text", "json"], "One line a request, on stderr.")
@click.option("--log-prompts", is_flag=True, help="Put each request's prompt in its log line.")
@shared.batch_size_option
@_limit_options
@served_options
def serve(host: str, port: int, api_key_file: str | None, log_format: str, **options: Any) -> None:
    """Serve generation, edits and refinement over HTTP, until SIGTERM or Ctrl-C.

    Every option can also come from the environment: --max-queue is HOIFAST_MAX_QUEUE, and so on. Commas
    separate the values of a repeatable one.
    """
    needs_extra("serve", *MODULES)
    from hoifast.server.running import run

    limits = Limits(**shared.take(options, tuple(limit.name for limit in fields(Limits))))
    model = served_model(options, options["tasks"])

    def load() -> Pipeline:
        from hoifast.pipeline import Pipeline

        return Pipeline.load(**model)

    key = _read_key(api_key_file) if api_key_file is not None else os.environ.get(KEY_VARIABLE)
    _log_to_stderr(log_format)
    run(load, host, port, key, limits, **options)


def _read_key(name: str) -> str:
    try:
        return Path(name).expanduser().read_text("utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text: save it as UTF-8") from None


def _log_to_stderr(log_format: str) -> None:
    """With times and tracebacks, as a service's log is read later."""
    from hoifast.cli.console import LOGGERS
    from hoifast.server.monitoring import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter()
        if log_format == "json"
        else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    levels = dict.fromkeys(LOGGERS, logging.INFO) | {"uvicorn.error": logging.WARNING}
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(handler)
        click.get_current_context().call_on_close(lambda logger=logger: logger.removeHandler(handler))
