"""`hoifast sample`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from functools import partial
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
    splits: tuple[str, ...],
    names: tuple[str, ...],
    table: str | None,
    methods: tuple[str, ...],
    **options: Any,
) -> None:
    """Make a benchmark's images for each method, ready for `hoifast evaluate`.

    Run the same command again to go on after a stop, or with more methods, categories or seeds to add them.
    """
    from hoifast.cli.console import display
    from hoifast.evaluation.interactions import choose

    _check_protocol(protocol, options)
    named = [name.strip() for text in methods for name in text.split(",")]
    chosen = [each for name in named for each in (METHODS_OF[protocol] if name == "all" else [name])]
    categories = choose(splits, names, absolute(table) if table else None) if splits or names or table else []
    model, bundle = options["model"], bundle_of(options["model"])
    with display(1) as shown:
        run = shared.take(options, (*shared.MODEL_OPTIONS, "batch_size", "ray", "workers"))
        make = (_sa_hoi if protocol == "sa-hoi" else _gecho)(categories, bundle.categories, **options)
        summary = make(
            folder=absolute(output), methods=chosen or DEFAULT_METHODS[protocol], progress=shown.count, **run
        )
        for part in summary.images | summary.withheld:
            flagged = summary.withheld[part]
            withheld = f", and {flagged:,} withheld by the safety checker" if flagged else ""
            shown.say(
                f"{part}: {counted(summary.images[part], 'image')}{withheld}", "yellow" if flagged else None
            )
        command = shlex.join(["hoifast", "evaluate", output, *["--model", model] * bool(bundle.detector)])
        onward = f" Next: {command}" if summary.images.keys() - {"real"} else ""
        shown.say(f"This run sampled {summary.made:,}.{onward}")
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
    categories: list[Interaction],
    drawable: tuple[str, ...],
    n: int | None,
    seed: int | None,
    seeds: tuple[str, ...],
    annotations: str | None,
    images: str | None,
    references: int,
    size: tuple[int | None, int | None],
    **fields: Any,
) -> Callable[..., Summary]:
    from hoifast.evaluation import interactions, sampling
    from hoifast.evaluation.references import References
    from hoifast.evaluation.seeds import read_seeds

    if (annotations is None) != (images is None):
        raise InputError("real references need both --annotations FILE and --images DIR")
    if seeds and seed is not None:
        raise InputError("--seeds lists the seeds themselves: leave --seed out")
    listed = {category: each[:n] for category, each in read_seeds(seeds).items()}
    return partial(
        sampling.sample,
        categories=categories or list(listed) or interactions.choose(names=drawable),
        numbers=range(seed or 0, (seed or 0) + (50 if n is None else n)),
        seeds=listed or None,
        request=Request("", width=size[0], height=size[1], **shared.request_fields(fields)),
        references=References(absolute(annotations), absolute(images), references)
        if annotations and images
        else None,
    )


def _gecho(
    categories: list[Interaction],
    _drawable: tuple[str, ...],
    n: int | None,
    annotations: str | None,
    images: str | None,
    **fields: Any,
) -> Callable[..., Summary]:
    from hoifast.evaluation import gecho

    if annotations is None or images is None:
        raise InputError("--protocol gecho inpaints a test set: give --annotations FILE and --images DIR")
    if n == 0:
        raise InputError("--protocol gecho crops no references: give -n 1 or more")
    return partial(
        gecho.sample,
        annotations=absolute(annotations),
        images=absolute(images),
        categories=categories or gecho.DEFAULT_CATEGORIES,
        limit=n,
        request=InpaintRequest("", seed=fields.pop("seed", None) or 0, **fields),
    )
