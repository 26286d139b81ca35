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
    """Build, list and clear compiled engines and tuned kernels."""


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
@click.option("--batch-size", type=click.IntRange(1), help="Prepare for batches too.  [default: one image]")
@shared.model_options
@shared.adapter_options
def build(
    sizes: list[tuple[int, int]], inpaint: bool, pose: bool, batch_size: int | None, **options: Any
) -> None:
    """Build a model's engines, and choose the fastest kernels for this GPU, ahead of their first use.

    Here --engine auto means triton, and trt too if TensorRT is installed. On a CPU it means openvino.
    """
    from hoifast.cli.console import display

    model = shared.take(options | {"safety_checker": False}, shared.MODEL_OPTIONS)
    if model["engine"] == "torch":
        raise InputError("the torch engine has nothing to build: use another --engine")
    checked_sizes(sizes)
    with display(1) as shown:
        from hoifast.pipeline import Pipeline
        from hoifast.runtime.registry import find_device
        from hoifast_engines.selection import engine_to_build

        if model["engine"] == "auto":
            model["engine"] = engine_to_build(find_device(model["device"]))
        with Pipeline.load(task="inpaint" if inpaint else None, batch_size=batch_size, **model) as pipeline:
            pipeline.build_engines(sizes, pose=pose)
        shown.say(f"The {pipeline.engine} engine is ready, and agrees with the torch engine.")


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
            "choices": entry.recall("choices"),
        }
        click.echo(json.dumps(record) if as_json else _line(record))
    click.echo(f"{_total(entries)} in {engines_dir()}", err=True)


@engines.command()
def clear() -> None:
    """Delete every engine, verdict, timing and kernel choice. Downloaded models stay."""
    from hoifast_engines import cache

    click.echo(f"Deleted {_total(cache.clear())}.", err=True)


def _line(record: dict[str, Any]) -> str:
    is_timing = record["timing"] or record["dtype"] is None  # a GPU's own timings hold for any precision
    state = "verified" if record["verdict"] else "timed" if is_timing else "unverified"
    columns = (
        "{engine:<8} {network:<28} {dtype:<8} {megabytes:>6,.0f} MB  {state:<10} {used}  {model}, {device}"
    )
    return columns.format(
        **record | {"dtype": record["dtype"] or "any"}, state=state, megabytes=record["bytes"] / 1e6
    )


def _total(entries: list[Any]) -> str:
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    return f"{count} ({sum(entry.size for entry in entries) / 1e9:.2f} GB)"
