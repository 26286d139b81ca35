"""python -m tools.mini COMMAND: renders the scenes of the bundled model, trains it, and measures it."""

import time
from collections.abc import Callable
from pathlib import Path

import click
import cv2
import torch

from hoifast.loading.bundle import MINI
from tools.mini.ablation import ablation
from tools.mini.audit import audit
from tools.mini.probe import probe
from tools.mini.render.datasets import write_dataset
from tools.mini.render.scene import SIZE, render
from tools.mini.repair import repair, weak_limbs
from tools.mini.rounds import report_rounds
from tools.mini.schedule import schedule
from tools.mini.shortcuts import shortcuts
from tools.mini.study import load_pipeline, measure, report
from tools.mini.train.export import export
from tools.mini.train.loop import Paused, Run
from tools.mini.train.stages import STAGES
from tools.mini.verbs import verbs

_FOLDER = click.Path(file_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(0, min_open=True)
_work = click.option("--work", type=_FOLDER, default="runs/mini", help="Holds checkpoints and cached scenes.")
_device = click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu")
_first_seed = click.option("--seed", type=click.IntRange(0), default=0, help="Image k uses seed + k.")
_model = click.option(
    "--model",
    type=click.Path(True, file_okay=False, path_type=Path),
    default=MINI,
    show_default="hoifast/mini",
)


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Renders the scenes of the bundled `mini` model, trains it, and measures it."""
    cv2.setNumThreads(0)  # the pictures are too small to share out


@main.command("render")
@click.argument("folder", type=_FOLDER)
@click.option("--count", type=click.IntRange(1), default=100)
@_first_seed
@click.option("--size", type=click.IntRange(32, 2048), default=SIZE)
def render_command(folder: Path, count: int, seed: int, size: int) -> None:
    """Writes a data set in COCO's and HICO-DET's formats."""
    write_dataset(folder, (render(seed + k, size=size) for k in range(count)))


@main.command("train")
@click.argument("stages", nargs=-1, type=click.Choice(list(STAGES)))
@_work
@_device
@click.option("--budget", type=_POSITIVE, default=1.0, help="Multiplies the numbers of steps and scenes.")
@click.option("--minutes", type=_POSITIVE, help="Save and stop after this long; the same command resumes.")
@click.option("--compile", "compiled", is_flag=True, help="Compile the U-Nets, which takes minutes.")
def train_command(
    stages: tuple[str, ...], work: Path, device: str, budget: float, minutes: float | None, compiled: bool
) -> None:
    """Trains STAGES, or trains them all and exports to WORK/export."""
    deadline = time.monotonic() + 60 * (minutes or float("inf"))
    run = Run(work, torch.device(device), budget, deadline, compiled)
    try:
        for name in stages or STAGES:
            train, steps = STAGES[name]
            train(run, run.scaled(steps))
        if not stages:
            export(run, work / "export")
    except Paused as stage:
        click.echo(f"Paused in {stage}. Run the same command to go on.", err=True)
    except FileNotFoundError as error:
        raise click.ClickException(str(error)) from error


@main.command("export")
@click.argument("folder", type=_FOLDER)
@_work
def export_command(folder: Path, work: Path) -> None:
    """Writes the weights reached so far to FOLDER, laid out as hoifast/mini is."""
    try:
        export(Run(work, torch.device("cpu")), folder)
    except FileNotFoundError as error:
        raise click.ClickException(str(error)) from error


def _study(name: str, count: int, run: Callable[[Path, range, str], str], help: str) -> None:
    @main.command(name, help=help)
    @_model
    @_device
    @click.option("--count", type=click.IntRange(2), default=count)
    @_first_seed
    def command(model: Path, device: str, count: int, seed: int) -> None:
        click.echo(run(model, range(seed, seed + count), device))


_study(
    "study",
    240,
    lambda *given: report(measure(*given)),
    "Measures the drafts, and the change that each preset's guidance makes.",
)
_study(
    "probe", 96, probe, "Measures how the standard preset's effect varies with its strength and its masks."
)
_study(
    "rounds",
    200,
    lambda model, seeds, device: report_rounds(load_pipeline(model, device), seeds),
    "Measures how well each inversion reproduces a picture, and the score by round.",
)
_study(
    "ablation", 200, ablation, "Measures what the ControlNet, the LoRA and each placement do in inpainting."
)
_study("repair", 200, repair, "Measures what refine repairs, and what it leaves alone.")
_study("weak-limbs", 200, weak_limbs, "Counts the generated images with a weak limb, by method.")
_study("schedule", 200, schedule, "Measures how near the cheap guided round stays to the exact one.")
_study("shortcuts", 96, shortcuts, "Measures what each candidate for --fast saves and costs.")
_study("verbs", 120, verbs, "Measures how often the interaction scorer passes right and wrong verbs.")


@main.command("audit")
@_model
@click.option("--count", type=click.IntRange(2), default=1000)
@_first_seed
def audit_command(model: Path, count: int, seed: int) -> None:
    """Measures the pose model and the segmenter against the renderer's labels."""
    click.echo(audit(model, range(seed, seed + count)))


if __name__ == "__main__":
    main()
