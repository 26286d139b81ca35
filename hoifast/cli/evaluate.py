"""`hoifast evaluate`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hoifast.cli.options import flag
from hoifast.errors import needs_extra, spelled

if TYPE_CHECKING:
    from hoifast.evaluation.scoring import Evaluation


@click.command(short_help="Score any folder of images on the HOI benchmark's metrics.")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--real", metavar="DIR", help="Real references.  [default: those that `hoifast sample` cropped]"
)
@click.option(
    "--detections",
    metavar="FILE",
    multiple=True,
    help="An HOI detector's CSV file, for HOIF; one for each DIR.  [default: DIR/detections.csv, "
    "or the hoid.json files of SA-HOI's script]",
)
@click.option("--baseline", metavar="NAME", help="What the others are compared with.  [default: the first]")
@click.option("--model", metavar="mini|DIR", help="Measure with this bundle's own small models alone.")
@click.option("--detector", metavar="FILE|none", help="Mask R-CNN weights, or an ONNX segmenter.")
@click.option("--pose-model", metavar="FILE|none", help="A SimCC ONNX export, in place of RTMPose-m.")
@click.option("--hand-model", metavar="FILE|none", help="The same for hands.")
@click.option("--animal-model", metavar="FILE|none", help="The same for animals.")
@click.option(
    "--clip", metavar="ID|DIR|none", help="For R-accuracy and GeCHO's metrics.  [default: ViT-H/14]"
)
@click.option(
    "--scorer",
    metavar="ID|DIR|FILE|none",
    help="A SigLIP, a CLIP or an ONNX verb classifier, for the built-in HOIF.  [default: --clip]",
)
@click.option("--inception", metavar="FILE|none", help="torch-fidelity's weights, for FID and KID.")
@click.option("--dino", metavar="ID|DIR", help="Add the Fréchet distance on this DINOv2's features.")
@click.option("--device", default="auto", show_default=True, help="cpu, cuda, cuda:N or mps.")
@click.option(
    "--batch-size", type=click.IntRange(1), default=16, show_default=True, help="Images analysed together."
)
@click.option(
    "-o", "--output", metavar="DIR", help="For the report.  [default: a new folder, NAME-evaluation]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the JSON, not the table.")
def evaluate(
    folders: tuple[str, ...],
    real: str | None,
    detections: tuple[str, ...],
    baseline: str | None,
    model: str | None,
    batch_size: int,
    output: str | None,
    as_json: bool,
    **models: Any,
) -> None:
    """Score the images in each DIR: a folder that `sample` or `synthesize` made, or any other.

    It prints a table, and writes report.html, metrics.json, metrics.csv and images.csv.
    """
    needs_extra("eval", "scipy", "torch_fidelity")
    from hoifast.cli.console import display
    from hoifast.cli.output import check_writable
    from hoifast.evaluation import export, scoring
    from hoifast.evaluation.folders import open_folder
    from hoifast.evaluation.models import Models
    from hoifast.evaluation.page import reasons
    from hoifast.run_folder import RunFolder

    default = f"{open_folder(folders[0]).name[:50]}-evaluation"
    check_writable(Path(output or ".").expanduser())
    if output is None:  # the name is taken at once, so that two evaluations never share one
        run = RunFolder.numbered(Path(default), export.LAYOUT)
    else:
        run = RunFolder(Path(output).expanduser(), export.LAYOUT)
    with run.claim(), display(1) as shown:
        evaluation = scoring.evaluate(
            folders,
            real,
            models=Models(bundle=model, **models),
            detections=detections,
            baseline=baseline,
            batch_size=batch_size,
            progress=shown.count,
        )
        in_flags = {metric: spelled(reason, flag) for metric, reason in evaluation.not_computed.items()}
        export.write_claimed(evaluation := replace(evaluation, not_computed=in_flags), run)
    if as_json:
        click.echo(json.dumps(export.to_json(evaluation)))
    else:
        _print_tables(evaluation)
    for reason, labels in reasons(evaluation).items():
        shown.say(f"Not computed: {'; '.join(labels)} ({reason}).", "dim")
    for note in (*evaluation.notes, *[scoring.SELECTION_CAVEAT] * (len(evaluation.sets) > 1)):
        shown.say(note, "yellow")
    shown.say(f"Wrote {run.path / 'report.html'}, with the JSON and CSV files beside it.")


def _print_tables(evaluation: Evaluation) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from hoifast.evaluation.page import rows, verdict

    marks = {"good": ("▲ ", "green"), "bad": ("▼ ", "red"), "": ("", "")}
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)  # a figure is never cut
    for group in evaluation.groups:
        columns = (Column(name, justify="right") for name in group.scores)
        table = Table(group.name, *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.add_row("Images", *(f"{group.counts[name]:,}" for name in group.scores))
        for key, metric in rows(group.scores).items():
            figures = []
            for name, own in group.scores.items():
                mark, style = marks[verdict(group, name, key, evaluation.baseline)]
                figures.append(Text(mark + metric.shown(own[key].value), style) if key in own else Text("–"))
            table.add_row(", on ".join(filter(None, (metric.title, group.partial.get(key)))), *figures)
        console.print(table)
    if any(group.differences for group in evaluation.groups):
        console.print(f"▲ better or ▼ worse than {evaluation.baseline}, by a paired 95% bootstrap interval.")
