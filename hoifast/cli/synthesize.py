"""`hoifast synthesize`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hoifast.cli import options as shared
from hoifast.cli.options import field
from hoifast.errors import HoifastError, InputError, counted
from hoifast.request import InpaintRequest, PromptSyntax
from hoifast.synthesis.settings import SHARED_FIELDS, ImageFormat, PlacementName, SamplingName, Settings

if TYPE_CHECKING:
    from hoifast.synthesis.tally import Tally
    from hoifast.synthesis.worker import Outcome


@click.command(short_help="Make labelled training images for rare interactions.")
@click.option("--annotations", metavar="FILE", required=True, help="HICO-DET pairs, in either format.")
@click.option("--images", metavar="DIR", help="The folder of the images that they name.")
@click.option("--count", type=click.IntRange(1, 10_000_000), required=True, help="How many images to accept.")
@click.option("-o", "--output", metavar="DIR", help="A new folder, or a data set to continue.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and load and write nothing.")
@field(Settings, "seed", int, "Decides every draw.")
@field(Settings, "sampling", SamplingName, "Rare categories first, all categories alike, or all pairs alike.")
@click.option(
    "--category", metavar="NAME", multiple=True, help="Draw only this one, such as ride_horse. Repeatable."
)
@field(Settings, "rare_below", int, "Draw only categories with fewer pairs than this.")
@field(Settings, "with_no_interaction", bool, "Also draw the no_interaction categories.")
@field(Settings, "max_per_source", int, "The most images made from one photo; 0 is no limit.")
@field(Settings, "borrow_below", int, "A category with fewer photos also uses other photos of its object.")
@field(Settings, "vary_layout", bool, "Mirror, scale and shift the pair when a photo is used again.")
@field(Settings, "give_up", int, "Rejections in a row that end a category.")
@field(
    Settings,
    "placement",
    PlacementName,
    "Put the object in the source's box, or where attention picks. Needs an adapter.  [default: box]",
)
@shared.control_scale_option
@shared.sampler_choice("ddpm")
@shared.sampling_options(45)
@shared.request_option(InpaintRequest, "prompt_syntax", PromptSyntax)
@shared.fast_option
@click.option(
    "--detector",
    metavar="ID|DIR|FILE|mini",
    help="The filter: a transformers detector or an ONNX segmenter.  [default: Grounding DINO; mini's own]",
)
@field(Settings, "person_score", float, "The minimum score of a person.")
@field(Settings, "object_score", float, "The minimum score of the object.")
@click.option(
    "--scorer",
    metavar="ID|DIR|FILE|mini|none",
    help="Scores the verb: a SigLIP, a CLIP or an ONNX classifier.  [default: SigLIP B/16; mini's own]",
)
@field(Settings, "verb_score", float, "The minimum score of the verb.  [default: the scorer's, if any]")
@field(Settings, "image_format", ImageFormat, "Of the images. Only a PNG carries its settings.")
@click.option("--max-bad", default=0.02, show_default=True, help="The share of photos that may be unusable.")
@click.option(
    "--batch-size",
    type=click.IntRange(1, 1024),
    default=8,
    show_default=True,
    help="Images sampled together.",
)
@shared.ray_option
@shared.inpaint_model_options
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON an image, or the plan as JSON.")
def synthesize(
    annotations: str, images: str | None, count: int, output: str | None, as_json: bool, **options: Any
) -> None:
    """Repaint the people and objects of a HICO-DET data set, and keep the images that a detector confirms.

    The same command continues a run that was stopped, and a higher --count adds to a finished one.
    """
    inpainting = shared.take(options, SHARED_FIELDS)
    settings = Settings(**shared.take(options, tuple(Settings.model_fields)), inpainting=inpainting)
    models = shared.take(options, (*shared.MODEL_OPTIONS, "scorer"))
    from hoifast.cli.console import display
    from hoifast.synthesis import run
    from hoifast.synthesis.folder import IMAGES
    from hoifast.synthesis.models import WorkerSpec
    from hoifast.synthesis.summary import SUMMARY

    if options.pop("dry_run"):
        with display(1):
            synthesis = run.Synthesis(annotations, images or ".", output, settings, WorkerSpec.of(**models))
            forecast = synthesis.forecast(count)
        _print_plan(forecast, count, sorted(synthesis.photos.missing) if images else None, as_json)
        return
    if images is None or output is None:
        raise InputError("give --images DIR and -o DIR, or --dry-run to see only the plan")
    options |= models

    def report(outcome: Outcome, tally: Tally) -> None:
        if as_json and (name := outcome.record.file_name):
            record = outcome.record.model_dump(exclude={"cause", "has_preview"})
            shown.deliver(json.dumps({"path": str(Path(output, IMAGES, name))} | outcome.details | record))
        shown.count(f"{tally.accepted:,} of {count:,} accepted, {tally.tried:,} tried", tally.accepted, count)

    with display(count) as shown:
        tally = run.synthesize(annotations, images, output, count, settings, progress=report, **options)
        deleted = f", less {tally.deleted:,} deleted since" if tally.deleted else ""
        shown.say(
            f"Accepted {tally.accepted:,} of {counted(tally.tried, 'candidate')}{deleted}. Photos used: "
            f"{len(tally.photos_used):,}. Categories given up: {len(tally.given_up)}. "
            f"Sources skipped: {len(tally.skipped):,}. See {Path(output, SUMMARY)}"
        )
    if tally.accepted < count:
        raise HoifastError(
            f"every category was given up at {tally.accepted:,} of {counted(count, 'image')}: see why in "
            f"{Path(output, SUMMARY)}, then try another model, detector, --give-up or --max-per-source in a "
            "new folder"
        )


def _print_plan(forecast: Tally, count: int, missing: list[str] | None, as_json: bool) -> None:
    order, photos, most = forecast.order, len(forecast.images_of), max(forecast.images_of.values())
    rows: list[dict[str, Any]] = [
        {"id": each.id, "verb": each.verb, "object": each.object, "pairs": order.before[each]}
        | {"images": row.verdicts["accepted"], "photos": len(row.used)}
        for each, row in forecast.rows.items()
    ]
    if as_json:
        totals = {"images": forecast.accepted, "photos": photos, "most_per_photo": most}
        plan = {"sources": len(order.names), "missing": missing, **totals, "categories": rows}
        click.echo(json.dumps(plan))
        return
    click.echo(f"{'id':>3}  {'category':<32}{'pairs':>7}{'images':>9}{'photos':>9}")
    for row in rows:
        name = f"{row['verb']} {row['object']}"
        click.echo(f"{row['id']:>3}  {name:<32}{row['pairs']:>7,}{row['images']:>9,}{row['photos']:>9,}")
    click.echo(
        f"If every candidate is accepted, {counted(forecast.accepted, 'image')} in "
        f"{counted(len(rows), 'category')} will rest on {counted(photos, 'photo')}, "
        f"with at most {most:,} ({most / forecast.accepted:.2%}) from one."
    )
    if forecast.accepted < count:
        click.echo(f"The photos allow no more than that: raise --max-per-source to reach {count:,}.")
    if missing is not None:
        click.echo(f"{len(missing):,} of the {len(order.names):,} photos that can be drawn are missing.")
