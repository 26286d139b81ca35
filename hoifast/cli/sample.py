"""`hoifast sample`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from hoifast.cli import options as shared
from hoifast.data.categories import SPLITS
from hoifast.errors import InputError, Option, counted
from hoifast.evaluation.methods import DEFAULT_METHODS, METHODS_OF, Protocol
from hoifast.files import absolute
from hoifast.loading.bundle import bundle_of
from hoifast.request import InpaintRequest, InversionName, PromptSyntax, Request

if TYPE_CHECKING:
    from hoifast.evaluation.interactions import Interaction
    from hoifast.evaluation.writing import Summary
    from hoifast.run_folder import Json

_METHODS_HELP = "A file holds methods of your own. " + " ".join(
    f"For {protocol}: {', '.join(METHODS_OF[protocol])}  [default: {','.join(DEFAULT_METHODS[protocol])}]."
    for protocol in get_args(Protocol)
)
# The options that only one protocol takes.
_OWN_OPTIONS: dict[Protocol, set[str]] = {
    "sa-hoi": {"seeds", "references", "size", "parts", "detector", "pose_model", "hand_model", "animal_model"}
    | Request.model_fields.keys() - InpaintRequest.model_fields.keys(),
    "gecho": {"adapter", "adapter_lora", "control_scale"},
}


@click.command(short_help="Make the images of SA-HOI's or GeCHO's benchmark.")
@click.option("-o", "--output", metavar="DIR", required=True, help="A new folder, or one to go on with.")
@shared.choice(
    "--protocol",
    Protocol,
    "Generate from prompts, or inpaint the pairs of --annotations in 45 steps of DDPM.",
)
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
@click.option("--method", "methods", metavar="NAME|FILE.py|all,...", multiple=True, help=_METHODS_HELP)
@click.option(
    "-n",
    type=click.IntRange(0, 10_000),
    help="Images for each category.  [default: 50; every listed seed; for gecho, every pair]",
)
@click.option("--seed", type=click.IntRange(0, 2**62), help="The first image's number.  [default: 0]")
@click.option(
    "--seeds",
    metavar="FILE",
    multiple=True,
    help="A JSON file of each category's seeds, as SA-HOI's authors publish them. Repeatable.",
)
@click.option(
    "--annotations",
    metavar="FILE",
    help="HICO-DET's, in either format: real references, or pairs to inpaint.",
)
@click.option("--images", metavar="DIR", help="The pictures that --annotations names.")
@click.option(
    "--references", type=click.IntRange(1), default=200, show_default=True, help="The most for each category."
)
@shared.size_option
@shared.sampler_option
@shared.guidance_options
@shared.request_option(Request, "inversion", InversionName)
@shared.request_option(Request, "prompt_syntax", PromptSyntax)
@shared.resampling_options
@shared.fast_option
@shared.batch_size_option
@shared.model_options
@shared.adapter_options
@shared.control_scale_option
@shared.ray_option
def sample(
    output: str,
    protocol: Protocol,
    n: int | None,
    annotations: str | None,
    images: str | None,
    **options: Any,
) -> None:
    """Make a benchmark's images for each method, ready for `hoifast evaluate`.

    Run the same command again to go on after a stop, or with more methods, categories or seeds to add them.
    """
    from hoifast.cli.console import display
    from hoifast.evaluation.interactions import choose

    _check_protocol(protocol, options)
    named = [name.strip() for text in options.pop("methods") for name in text.split(",")]
    chosen = [each for name in named for each in (METHODS_OF[protocol] if name == "all" else [name])]
    splits, names, table = map(options.pop, ("splits", "names", "table"))
    categories = choose(splits, names, absolute(table) if table else None) if splits or names or table else []
    files = [absolute(each) for each in (annotations, images) if each is not None]
    with display(1) as shown:
        run = shared.take(options, (*shared.MODEL_OPTIONS, "batch_size", "ray", "workers"))
        run |= {"methods": chosen or DEFAULT_METHODS[protocol], "progress": shown.count}
        make = _sa_hoi if protocol == "sa-hoi" else _gecho
        summary = make(absolute(output), categories, n, files, options, run)
        for part in summary.images | summary.withheld:
            flagged = summary.withheld[part]
            withheld = f", and {flagged:,} withheld by the safety checker" if flagged else ""
            made = counted(summary.images[part], "image")
            shown.say(f"{part}: {made}{withheld}", "yellow" if flagged else None)
        model = ["--model", run["model"]] if bundle_of(run.get("model")).detector else []
        onward = f" Next: {shlex.join(['hoifast', 'evaluate', output, *model])}"
        shown.say(f"This run sampled {summary.made:,}.{onward if summary.images.keys() - {'real'} else ''}")
    click.echo(output)


def _check_protocol(protocol: Protocol, options: dict[str, Any]) -> None:
    """Refuses the other protocol's options if they were given, and takes them out of `options` if not."""
    context = click.get_current_context()
    (other,) = _OWN_OPTIONS.keys() - {protocol}
    for name in sorted(_OWN_OPTIONS[other] & options.keys()):
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise InputError(Option(name), " goes with ", Option("protocol", other))
        del options[name]


def _sa_hoi(
    folder: Path, categories: list[Interaction], n: int | None, files: list[Path], options: Json, run: Json
) -> Summary:
    from hoifast.evaluation import interactions, sampling
    from hoifast.evaluation.references import References

    seed, seeds, limit, (width, height) = map(options.pop, ("seed", "seeds", "references", "size"))
    if len(files) == 1:
        raise InputError("real references need both --annotations FILE and --images DIR")
    if seeds and seed is not None:
        raise InputError("--seeds lists the seeds themselves: leave --seed out")
    listed = {category: each[:n] for category, each in sampling.read_seeds(seeds).items()}
    return sampling.sample(
        folder,
        categories or list(listed) or interactions.choose(names=bundle_of(run.get("model")).categories),
        numbers=range(seed or 0, (seed or 0) + (50 if n is None else n)),
        seeds=listed or None,
        request=Request("", width=width, height=height, **shared.request_fields(options)),
        references=References(files[0], files[1], limit) if files else None,
        **run,
    )


def _gecho(
    folder: Path, categories: list[Interaction], n: int | None, files: list[Path], options: Json, run: Json
) -> Summary:
    from hoifast.evaluation import gecho

    if len(files) < 2:
        raise InputError("--protocol gecho inpaints a test set: give --annotations FILE and --images DIR")
    if n == 0:
        raise InputError("--protocol gecho crops no references: give -n 1 or more")
    request = InpaintRequest("", seed=options.pop("seed") or 0, **options)
    chosen = categories or gecho.DEFAULT_CATEGORIES
    return gecho.sample(folder, files[0], files[1], chosen, limit=n, request=request, **run)
