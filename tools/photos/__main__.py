"""python -m tools.photos COMMAND: studies on real photos."""

import time
from itertools import islice
from pathlib import Path

import click
import cv2
import numpy as np
from tqdm import tqdm

from hoifast.perception import DEFAULT_SCORER
from hoifast.perception.parts import PARTS, hand_boxes
from hoifast.perception.pose import PoseModel, fetch_model
from tools.photos import repair
from tools.photos.cases import SOUND, SPOILERS, cases, clear_hands, clear_limbs, read_photos
from tools.photos.edits import DAMAGES
from tools.photos.mediapipe import MediaPipeHand
from tools.photos.movenet import MoveNet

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
@click.option("--seed", default=90000, help="Shuffles the test split.")
def sample_command(stanford40: Path, folder: Path, count: int, seed: int) -> None:
    """Writes photos of Stanford 40 to FOLDER, with DETR's boxes and SAM's masks in instances.json."""
    from tools.photos.stanford40 import write_sample

    write_sample(stanford40, folder, count, seed)


@main.command("verbs")
@click.argument("stanford40", type=_FOLDER)
@click.option("--scorer", default=DEFAULT_SCORER)
@click.option("--count", type=click.IntRange(1), default=15, help="Photos of each action in each split.")
def verbs_command(stanford40: Path, scorer: str, count: int) -> None:
    """Chooses the verb scorer's threshold on Stanford 40's training photos, and judges it on the others."""
    from hoifast.perception.verbs import load_scorer
    from tools.photos.verbs import study

    click.echo(study(load_scorer(scorer), stanford40, count))


@main.command("repair")
@click.argument("folder", type=_FOLDER)
@click.option("--pose-model", type=_FILE, help="A SimCC export, or MoveNet's .json.  [default: RTMPose-m]")
@click.option("--hand-model", type=_FILE, help="Study hands instead: SimCC, or MediaPipe's .tflite.")
@click.option("--shift", "shifts", multiple=True, default=[0.0, 0.2], help="Is added to the confidences.")
@click.option("--kind", "kinds", multiple=True, type=click.Choice(KINDS), help="[default: all]")
@click.option("--count", type=click.IntRange(1), help="Only so many photos.")
@click.option("--out", type=_NEW_FOLDER, default="runs/photos", help="Also keeps the pose model's answers.")
def repair_command(folder, pose_model, hand_model, shifts, kinds, count, out) -> None:
    """Repairs the photos of FOLDER/instances.json, in COCO's format, with painters whose answer is known.

    Prints a table, and writes each case to OUT/trials.jsonl and the worst twenty to OUT/worst.png.
    """
    out.mkdir(parents=True, exist_ok=True)
    files = {"body": pose_model or fetch_model(PARTS["body"])} | ({"hands": hand_model} if hand_model else {})
    models = {
        PARTS[part].option: repair.Memoised(_load(path, part), path, out / "poses.sqlite")
        for part, path in files.items()
    }
    kinds, trials = kinds or [kind for kind in KINDS if not (hand_model and kind in SPOILERS)], []
    (log := out / "trials.jsonl").write_text("")
    for photo in tqdm(islice(read_photos(folder), count), unit=" photos", disable=None):
        (joints,) = models["pose_model"]([photo.pixels], np.array([photo.person.box]))
        bones = clear_limbs(joints)
        if hand_model:
            boxes = hand_boxes(joints)
            bones = clear_hands(models["hand_model"]([photo.pixels] * len(boxes), boxes).reshape(-1, 21, 3))
        own = [
            repair.run(case, shift, models) for shift in shifts for case in cases(photo, joints, bones, kinds)
        ]
        with log.open("a") as file:
            file.writelines(each.to_json() + "\n" for each in own)
        trials += own
    if not trials:
        raise click.ClickException(f"No photo in {folder} suits the study.")
    repair.worst_sheet(trials).save(out / "worst.png")
    click.echo(repair.report(trials))
    poses = sum(model.asked for model in models.values())
    click.echo(f"{len(trials)} repairs, {poses} poses, {time.process_time():.0f} CPU seconds", err=True)


def _load(path: Path, part: str) -> repair.PoseModel:
    stand_in = {".json": MoveNet, ".tflite": MediaPipeHand}.get(path.suffix)
    return stand_in(path) if stand_in else PoseModel.load(path, part=PARTS[part])


if __name__ == "__main__":
    main()
