"""python -m tools.gpu_check"""

import sys
import time
from pathlib import Path

import click
import torch

from hoifast_engines.graph_spec import device_key
from tools.gpu_check import report
from tools.gpu_check.stages import LIMIT_SECONDS, ROOT, Progress, stages

_NAMES = click.Choice([stage.name for stage in stages(Path(), rehearsal=False)])
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option("--work", type=_FOLDER, default="runs/gpu-check", help="Holds logs, models and progress.")
@click.option("--stage", "chosen", type=_NAMES, multiple=True, help="Run only this, even if it has passed.")
@click.option("--minutes", type=click.FloatRange(0), help="Start no stage after this long.")
@click.option(
    "--photos",
    type=click.Path(True, file_okay=False, resolve_path=True, path_type=Path),
    help="Compare the detectors on these, with COCO's weights.",
)
@click.option(
    "--pose-model",
    type=click.Path(True, dir_okay=False, resolve_path=True, path_type=Path),
    help="An ONNX RTMPose-m for the benchmarks to count, where mmpose is not installed.",
)
def main(work: Path, chosen: tuple[str, ...], minutes: float | None, **inputs: Path | None) -> None:
    """Runs each stage that has not passed yet, the most valuable first, and updates docs/results.md.

    A stage takes under 8 minutes, and one that fails stops no other. Without a GPU this is a rehearsal, on
    small networks and the simulated device, whose page stays in the work folder.
    """
    rehearsal, began = not torch.cuda.is_available(), time.monotonic()
    setup = device_key("any", torch.device("cpu" if rehearsal else "cuda:0"))
    progress = Progress(work, setup)
    page = work / "results.md" if rehearsal else ROOT / "docs" / "results.md"
    planned = stages(work, rehearsal=rehearsal, **inputs)
    wanted = [stage for stage in planned if stage.name in chosen or not chosen]
    for stage in wanted:
        if not chosen and progress.outcome(stage) == "passed":
            continue
        if minutes is not None and time.monotonic() - began >= 60 * minutes:
            click.echo("The time is up. The same command resumes.")
            break
        click.echo(f"{stage.name}: ", nl=False)
        click.echo(f"{progress.run(stage, LIMIT_SECONDS)} ({stage.log(work)})")
        report.write(page, planned, progress, rehearsal=rehearsal)
    click.echo(f"The results are in {page}.")
    sys.exit(any(progress.outcome(stage) in ("failed", "timed out") for stage in wanted))


if __name__ == "__main__":
    main()
