"""`hoifast engines build`, `list` and `clear`."""

import json
from datetime import datetime
from typing import Any

import click

from hoifast.cli import options as shared
from hoifast.errors import InputError
from hoifast.request import checked_sizes


@click.group()
def engines() -> None:
    """Build, list and clear compiled engines."""


@engines.command()
@click.option(
    "--size",
    "sizes",
    metavar="WxH",
    multiple=True,
    callback=lambda context, option, texts: [shared.parse_size(context, option, text) for text in texts],
    help="Repeatable.  [default: the model's]",
)
@click.option(
    "--inpaint", is_flag=True, help="Build an inpainting model's: by default, Stable Diffusion 2's."
)
@click.option("--pose/--no-pose", default=True, help="Also fetch the detector and build the pose model.")
@shared.model_options
@shared.adapter_options
def build(sizes: list[tuple[int, int]], inpaint: bool, pose: bool, **options: Any) -> None:
    """Build a model's engines ahead of their first use. Here --engine auto means trt."""
    from hoifast.cli.console import display

    model = shared.take(options | {"safety_checker": False}, shared.MODEL_OPTIONS)
    if model["engine"] == "auto":
        model["engine"] = "trt"
    if model["engine"] not in ("trt", "onnx"):
        raise InputError(f"the {model['engine']} engine has nothing to build: use --engine trt or onnx")
    checked_sizes(sizes)
    with display(1) as shown:
        from hoifast.pipeline import Pipeline

        Pipeline.load(task="inpaint" if inpaint else None, **model).build_engines(sizes, pose=pose)
        shown.say("The engines are built, and agree with the torch engine.")


@engines.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON an entry.")
def list_entries(as_json: bool) -> None:
    """Show the cache, the most recently used entry first."""
    from hoifast_engines import cache
    from hoifast_engines.storage import engines_dir

    entries = cache.entries()
    for entry in entries:
        record = {
            "model": entry.label,
            **{
                name: entry.cache_key.get(name)
                for name in ("engine", "network", "dtype", "device", "library")
            },
            "bytes": entry.size,
            "used": datetime.fromtimestamp(entry.used).isoformat(" ", "minutes"),
            "path": str(entry.folder),
            "verdict": entry.recall("verdict"),
            "timing": entry.recall("timing"),
        }
        click.echo(json.dumps(record) if as_json else _line(record))
    click.echo(f"{_total(entries)} in {engines_dir()}", err=True)


@engines.command()
def clear() -> None:
    """Delete every engine, verdict and timing. Downloaded models stay."""
    from hoifast_engines import cache

    click.echo(f"Deleted {_total(cache.clear())}.", err=True)


def _line(record: dict[str, Any]) -> str:
    state = "proven" if record["verdict"] else "timed" if record["timing"] else "unproven"
    columns = (
        "{engine:<6} {network:<26} {dtype:<8} {megabytes:>6,.0f} MB  {state:<8} {used}  {model}, {device}"
    )
    return columns.format(**record, state=state, megabytes=record["bytes"] / 1e6)


def _total(entries: list[Any]) -> str:
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    return f"{count} ({sum(entry.size for entry in entries) / 1e9:.2f} GB)"
