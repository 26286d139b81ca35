"""`hoifast sample`."""

import shlex
from typing import Any

import click

from hoifast.cli import options as shared
from hoifast.data.categories import SPLITS
from hoifast.errors import InputError
from hoifast.evaluation.methods import DEFAULT_METHODS, METHODS
from hoifast.request import InversionName, Request


def _parse_methods(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    names = [name.strip() for text in texts for name in text.split(",")]
    return list(METHODS if "all" in names else names or DEFAULT_METHODS)


@click.command(short_help="Make the HOI benchmark's images, for each method.")
@click.option("-o", "--output", metavar="DIR", required=True, help="A new folder, or one to go on with.")
@click.option(
    "--split",
    "splits",
    type=click.Choice(SPLITS),
    multiple=True,
    help="Repeatable.  [default: all three; for mini, the six categories that it knows]",
)
@click.option(
    "--category",
    "names",
    metavar="NAME",
    multiple=True,
    help="One of HICO-DET's, such as ride_horse, or your own VERB:OBJECT. Repeatable.",
)
@click.option(
    "--categories", "table", metavar="FILE", help="A CSV file of verb, object and, if you like, prompt."
)
@click.option(
    "--method",
    "methods",
    metavar="NAME,...",
    multiple=True,
    callback=_parse_methods,
    help=f"{', '.join(METHODS)}, or all.  [default: {','.join(DEFAULT_METHODS)}]",
)
@click.option(
    "-n", type=click.IntRange(0, 10_000), default=50, show_default=True, help="Seeds for each category."
)
@click.option(
    "--seed", type=click.IntRange(0, 2**62), default=0, show_default=True, help="The first one's number."
)
@click.option("--annotations", metavar="FILE", help="HICO-DET's, in either format, to crop real references.")
@click.option("--images", metavar="DIR", help="The pictures that --annotations names.")
@click.option(
    "--references", type=click.IntRange(1), default=200, show_default=True, help="The most for each category."
)
@shared.size_option
@shared.sampler_option
@shared.guidance_options
@shared.choice("--inversion", InversionName, "How IIR recovers the last image's sampling run.")
@shared.fast_option
@shared.batch_size_option
@shared.model_options
@shared.ray_option
def sample(
    output: str,
    splits: tuple[str, ...],
    names: tuple[str, ...],
    table: str | None,
    methods: list[str],
    n: int,
    seed: int,
    annotations: str | None,
    images: str | None,
    references: int,
    size: tuple[int | None, int | None],
    **options: Any,
) -> None:
    """Make the HOI benchmark's images for each method, and crop its real references.

    Run the same command again to go on after a stop, or with more methods, categories or seeds to add them.
    """
    from hoifast.cli.console import display
    from hoifast.evaluation import interactions, sampling
    from hoifast.evaluation.references import References
    from hoifast.files import absolute

    if (annotations is None) != (images is None):
        raise InputError("real references need both --annotations FILE and --images DIR")
    run = shared.take(options, (*shared.MODEL_OPTIONS, "batch_size", "ray", "workers"))
    mini = run.get("model") == "mini"
    categories = interactions.choose(splits, names, None if table is None else absolute(table), mini=mini)
    request = Request("", width=size[0], height=size[1], **shared.request_fields(options))
    real = References(absolute(annotations), absolute(images), references) if annotations and images else None
    with display(1) as shown:
        summary = sampling.sample(
            absolute(output),
            categories,
            methods,
            range(seed, seed + n),
            request=request,
            references=real,
            progress=shown.count,
            **run,
        )
        if summary.skipped:
            shown.say(
                f"Skipped {len(summary.skipped):,} of the references. The first: {summary.skipped[0]}",
                "yellow",
            )
        for part in summary.images | summary.withheld:
            flagged = summary.withheld[part]
            withheld = f", and {flagged:,} withheld by the safety checker" if flagged else ""
            shown.say(f"{part}: {summary.images[part]:,} images{withheld}", "yellow" if flagged else None)
        command = shlex.join(["hoifast", "evaluate", output, *["--model", "mini"] * mini])
        onward = f" Next: {command}" if summary.images.keys() & METHODS.keys() else ""
        shown.say(f"This run sampled {summary.made:,}.{onward}")
    click.echo(output)
