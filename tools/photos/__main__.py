"""python -m tools.photos COMMAND: studies on real photos."""

import json
import time
from itertools import islice
from pathlib import Path

import click
import cv2
import numpy as np
from tqdm import tqdm

from hoifast.perception.pose import PoseModel
from tools.photos import repair
from tools.photos.cases import SOUND, SPOILERS, cases, clear_limbs, read_photos
from tools.photos.edits import DAMAGES

KINDS = [SOUND, *DAMAGES, *SPOILERS]
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_NEW_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Studies on real photos."""
    cv2.setNumThreads(0)  # the pictures are too small to share out


@main.command("sample")
@click.argument("stanford40", type=_FOLDER)
@click.argument("folder", type=_NEW_FOLDER)
@click.option("--count", type=click.IntRange(1), default=120)
@click.option("--seed", default=80000, help="Shuffles the test split.")
def sample_command(stanford40: Path, folder: Path, count: int, seed: int) -> None:
    """Writes photos of Stanford 40 to FOLDER, with DETR's boxes and SAM's masks in instances.json."""
    from tools.photos.stanford40 import write_sample

    write_sample(stanford40, folder, count, seed)


@main.command("repair")
@click.argument("folder", type=_FOLDER)
@click.option("--pose-model", type=_FILE, help="A SimCC export, or MoveNet's .json.  [default: RTMPose-m]")
@click.option("--shift", "shifts", multiple=True, default=[0.0, 0.2], help="Is added to the confidences.")
@click.option("--kind", "kinds", multiple=True, type=click.Choice(KINDS), help="[default: all]")
@click.option("--count", type=click.IntRange(1), help="Only so many photos.")
@click.option("--out", type=_NEW_FOLDER, default="runs/photos", help="Also keeps the pose model's answers.")
def repair_command(folder, pose_model, shifts, kinds, count, out) -> None:
    """Repairs the photos of FOLDER/instances.json, in COCO's format, with painters whose answer is known.

    Prints a table, and writes each case to OUT/trials.jsonl and the worst twenty to OUT/worst.jpg.
    """
    out.mkdir(parents=True, exist_ok=True)
    poses = repair.Memoised(*_pose_model(pose_model), out / "poses.sqlite")
    trials = []
    for photo in tqdm(islice(read_photos(folder), count), unit=" photos", disable=None):
        (joints,) = poses([photo.pixels], np.array([photo.person.box]))
        for shift in shifts:
            for case in cases(photo, joints, clear_limbs(joints), kinds or KINDS):
                trials.append(repair.run(case, shift, {"pose_model": poses}, ["body"]))
    if not trials:
        raise click.ClickException(f"No photo in {folder} suits the study.")
    rows = ({name: value for name, value in vars(each).items() if name != "strip"} for each in trials)
    (out / "trials.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    repair.worst_sheet(trials).save(out / "worst.jpg", quality=90)
    click.echo(repair.report(trials))
    click.echo(f"{len(trials)} repairs, {poses.asked} poses, {time.process_time():.0f} CPU seconds", err=True)


def _pose_model(path: Path | None) -> tuple[repair.PoseModel, Path]:
    from hoifast.perception.parts import PARTS
    from hoifast.perception.pose import fetch_model
    from tools.photos.movenet import MoveNet

    path = path or fetch_model(PARTS["body"])
    return MoveNet(path) if path.suffix == ".json" else PoseModel.load(path), path


if __name__ == "__main__":
    main()
