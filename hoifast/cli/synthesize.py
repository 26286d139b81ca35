"""`hoifast synthesize`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hoifast.cli import options as shared
from hoifast.cli.fields import field
from hoifast.errors import HoifastError, InputError
from hoifast.synthesis.settings import SHARED_FIELDS, PlacementName, SamplingName, Settings

if TYPE_CHECKING:
    from hoifast.synthesis.plan import Plan
    from hoifast.synthesis.tally import Tally
    from hoifast.synthesis.worker import Outcome


@click.command(short_help="Make labelled training images for rare interactions.")
@click.option("--annotations", metavar="FILE", required=True, help="HICO-DET pairs, in either format.")
@click.option("--images", metavar="DIR", help="The folder of the images that they name.")
@click.option("--count", type=click.IntRange(1), required=True, help="How many images to accept.")
@click.option("-o", "--output", metavar="DIR", help="A new folder, or a data set to continue.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and load and write nothing.")
@field(Settings, "seed", int, "Decides every draw.")
@field(Settings, "sampling", SamplingName, "Rare categories first, all categories alike, or all pairs alike.")
@field(Settings, "rare_below", int, "Draw only categories with fewer pairs than this.")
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
@shared.fast_option
@click.option(
    "--detector",
    metavar="ID|DIR|FILE|mini",
    help="The filter: a transformers detector or an ONNX segmenter.  [default: Grounding DINO; mini's own]",
)
@field(Settings, "person_score", float, "The least score of a person.")
@field(Settings, "object_score", float, "The least score of the object.")
@click.option(
    "--batch-size", type=click.IntRange(1), default=8, show_default=True, help="Images sampled together."
)
@shared.ray_option
@shared.inpaint_model_options
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON an image, or the plan as JSON.")
def synthesize(
    annotations: str,
    images: str | None,
    count: int,
    output: str | None,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Repaint the people and objects of a HICO-DET data set, and keep the images that a detector confirms.

    The same command continues a run that was stopped, and a higher --count adds to a finished one.
    """
    inpainting = shared.take(options, SHARED_FIELDS)
    settings = Settings(**shared.take(options, tuple(Settings.model_fields)), inpainting=inpainting)
    models = shared.take(options, shared.MODEL_OPTIONS)
    if dry_run:
        from hoifast.synthesis.models import Models
        from hoifast.synthesis.run import Job

        job = Job.prepare(annotations, images or ".", settings, Models(**models))
        if output:
            job.store(output).check()
        _print_plan(job.plan, count, job.missing if images else None, as_json)
    elif images is None or output is None:
        raise InputError("give --images DIR and -o DIR, or --dry-run to see only the plan")
    else:
        _run(annotations, images, output, count, settings, as_json, **options, **models)


def _run(
    annotations: str, images: str, output: str, count: int, settings: Settings, as_json: bool, **options: Any
) -> None:
    from hoifast.cli.console import display
    from hoifast.synthesis import run
    from hoifast.synthesis.store import IMAGES
    from hoifast.synthesis.summary import SUMMARY

    def report(outcome: Outcome, tally: Tally) -> None:
        if as_json and (name := outcome.record.file_name):
            path = {"path": str(Path(output, IMAGES, name))}
            shown.deliver(json.dumps(path | outcome.details | outcome.record.model_dump(exclude={"cause"})))
        shown.count(f"{tally.accepted:,} of {count:,} accepted, {tally.tried:,} tried", tally.accepted, count)

    with display(count) as shown:
        tally = run.synthesize(annotations, images, output, count, settings, progress=report, **options)
        shown.say(
            f"Accepted {tally.accepted:,} of {tally.tried:,} candidates. Categories given up: "
            f"{len(tally.given_up)}. Sources skipped: {len(tally.skipped):,}. See {Path(output, SUMMARY)}"
        )
    if tally.accepted < count:
        raise HoifastError(
            f"every category was given up at {tally.accepted:,} of {count:,} images: see the reasons in "
            f"{Path(output, SUMMARY)}, then try another model, detector or --give-up in a new folder"
        )


def _print_plan(plan: Plan, count: int, missing: list[str] | None, as_json: bool) -> None:
    if as_json:
        rows = [
            {"id": c.id, "verb": c.verb, "object": c.object, "pairs": plan.before[c], "images": share * count}
            for c, share in plan.shares.items()
        ]
        click.echo(json.dumps({"sources": len(plan.names), "missing": missing, "categories": rows}))
        return
    click.echo(f"{'id':>3}  {'category':<32}{'pairs':>7}{'share':>9}{'images':>10}")
    for each, share in plan.shares.items():
        name = f"{each.verb} {each.object}"
        click.echo(f"{each.id:>3}  {name:<32}{plan.before[each]:>7,}{share:>9.3%}{share * count:>10,.1f}")
    absent = "" if missing is None else f", of which {len(missing):,} are missing"
    click.echo(
        f"{count:,} images, shared as above if all {len(plan.shares)} categories are accepted alike, from "
        f"{len(plan.names):,} source images{absent}."
    )
