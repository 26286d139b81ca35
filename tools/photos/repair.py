"""Does the repair leave sound photos alone, mend damaged ones, and refuse what spoils an object?"""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import stats

import hoifast
from tools.mini.study import share_interval, table
from tools.photos.cases import SOUND, SPOILERS, Case, difference
from tools.photos.edits import DAMAGES

PoseModel = Callable[[Sequence[np.ndarray], np.ndarray], np.ndarray]
TILE = 256


class Memoised:
    """A pose model whose answers are kept in a database, by the picture's content and the box."""

    def __init__(self, model: PoseModel, weights: Path, database: Path) -> None:
        self.model, self.identity, self.asked = model, hashlib.sha256(weights.read_bytes()), 0
        self.database = sqlite3.connect(database, timeout=60, check_same_thread=False)
        self.database.execute("PRAGMA synchronous = OFF")
        self.database.execute("CREATE TABLE IF NOT EXISTS poses (key BLOB PRIMARY KEY, joints BLOB)")

    def __call__(self, images: Sequence[np.ndarray], boxes: np.ndarray) -> np.ndarray:
        self.asked += len(images)
        return np.array([self._joints(*each) for each in zip(images, np.float64(boxes), strict=True)])

    def _joints(self, image: np.ndarray, box: np.ndarray) -> np.ndarray:
        digest = self.identity.copy()
        digest.update(np.ascontiguousarray(image))
        digest.update(np.r_[image.shape, box])
        if row := self.database.execute(
            "SELECT joints FROM poses WHERE key = ?", [digest.digest()]
        ).fetchone():
            return np.frombuffer(row[0]).reshape(-1, 3)
        (joints,) = np.float64(self.model([image], box[None]))
        with self.database:
            self.database.execute("REPLACE INTO poses VALUES (?, ?)", [digest.digest(), joints.tobytes()])
        return joints


def raised(model: PoseModel, shift: float) -> PoseModel:
    def call(images: Sequence[np.ndarray], boxes: np.ndarray) -> np.ndarray:
        joints = model(images, boxes)
        return np.dstack([joints[..., :2], np.minimum(joints[..., 2] + shift, 1)]) if shift else joints

    return call


@dataclass(frozen=True)
class Trial:
    photo: str
    kind: str
    shift: float
    outcome: str
    hit: bool | None  # changed, mended or spoiled, by kind. None: the painter had no chance to spoil
    gated: bool  # `generate` would have tried to repair it
    repaints: int
    error_before: float  # against the photo, in levels for each pixel of the person
    error_after: float
    regions: list[dict]
    strip: Image.Image  # the photo, what was given, and the result

    def to_json(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if name != "strip"})

    @property
    def failed(self) -> bool:
        return self.hit is (self.kind not in DAMAGES)


def run(case: Case, shift: float, models: dict[str, PoseModel]) -> Trial:
    """`models` has the `pose_model`, and the `hand_model` if only hands are to be tried."""
    parts = ["hands" if "hand_model" in models else "body"]
    options = {name: raised(model, shift) for name, model in models.items()} | {"parts": parts}
    given, truth = Image.fromarray(case.given), case.photo.pixels
    repair = hoifast.repair(given, case.paint, hoifast.PoseCritic(case.detect, **options), seed=1)
    try:
        gated = bool(hoifast.PoseCritic(case.detect, **options, only_doubted=True).regions(given))
    except hoifast.CannotJudge:
        gated = False
    result = np.array(repair.image)
    before, after = difference(case.given, truth), difference(result, truth)
    if case.kind == SOUND:
        hit = bool(after.any())
    elif case.kind in SPOILERS:
        hit = case.is_much(case.lost(result)) if case.is_much(case.spoiled & case.painted) else None
    else:
        hit = bool(after[case.damage].sum() < before[case.damage].sum() / 2)
    regions = [
        {
            "name": attempt.region.name,
            "chosen": attempt.chosen,
            "candidates": [(each.gain and round(each.gain, 3), each.verdict) for each in attempt.candidates],
        }
        for attempt in repair.attempts
    ]
    errors = (float(each.sum() / 3 / case.photo.person.area) for each in (before, after))
    strip = _strip([truth, case.given, result], np.maximum(before, after))
    return Trial(
        case.photo.name, case.kind, shift, repair.outcome, hit, gated, case.repaints, *errors, regions, strip
    )


def _strip(pictures: Sequence[np.ndarray], error: np.ndarray) -> Image.Image:
    """The pictures side by side, each cut to what differs and its surroundings."""
    x1, y1, x2, y2 = Image.fromarray(error > 0).getbbox() or (0, 0, *error.shape[::-1])
    margin, strip = max(x2 - x1, y2 - y1) // 3, Image.new("RGB", (len(pictures) * TILE, TILE))
    for index, picture in enumerate(pictures):
        cut = picture[max(y1 - margin, 0) : y2 + margin, max(x1 - margin, 0) : x2 + margin]
        strip.paste(ImageOps.pad(Image.fromarray(cut), (TILE, TILE)), (index * TILE, 0))
    return strip


def worst_sheet(trials: Iterable[Trial], count: int = 20) -> Image.Image:
    """Of the failures, half that the repair made worst, and then the worst damage that it left."""
    failures = {(each.photo, each.kind): each for each in trials if each.failed}.values()
    harmed = [each for each in failures if each.kind not in DAMAGES]
    harmed = sorted(harmed, key=lambda each: each.error_before - each.error_after)[: count // 2]
    left = sorted((each for each in failures if each.kind in DAMAGES), key=lambda each: -each.error_after)
    sheet = Image.new("RGB", (2 * (3 * TILE + 16), count // 2 * TILE), "white")
    for index, trial in enumerate([*harmed, *left][:count]):
        column, row = divmod(index, count // 2)
        x, y, label = column * (3 * TILE + 16), row * TILE, f"{trial.photo} {trial.kind} +{trial.shift:g}"
        sheet.paste(trial.strip, (x, y))
        ImageDraw.Draw(sheet).text((x + 4, y + 2), label, font_size=14, stroke_width=2, stroke_fill="black")
    return sheet


def _pooled(trials: Sequence[Trial], hit: Callable[[Trial], bool]) -> str:
    """A share, with a 95% bootstrap interval over photos, since one photo gives several cases."""
    by_photo = defaultdict(list)
    for trial in trials:
        by_photo[trial.photo].append(hit(trial))
    hits, counts = [sum(each) for each in by_photo.values()], [len(each) for each in by_photo.values()]
    if len({own / count for own, count in zip(hits, counts, strict=True)}) < 2:  # nothing to resample
        return share_interval(list(map(hit, trials)))
    share = lambda hits, counts, axis: hits.sum(axis) / counts.sum(axis)  # noqa: E731
    found = stats.bootstrap((hits, counts), share, paired=True, method="percentile", rng=0)
    low, high = found.confidence_interval
    return f"{sum(hits)}/{sum(counts)} = {sum(hits) / sum(counts):.1%} [{low:.1%}, {high:.1%}]"


def _column(trials: Sequence[Trial]) -> dict[str, str]:
    def hits(kind: str) -> str:
        return share_interval([each.hit for each in trials if each.kind == kind and each.hit is not None])

    kinds = dict.fromkeys(each.kind for each in trials)
    sound, damaged = ([each for each in trials if each.kind in own] for own in ([SOUND], DAMAGES))
    return {
        "Sound photos changed": hits(SOUND),
        "  of those that were repainted": share_interval([each.hit for each in sound if each.repaints]),
        "Damaged photos mended": _pooled(damaged, lambda each: each.hit),
        **{f"  {kind}": hits(kind) for kind in DAMAGES if kind in kinds},
        "Damaged photos made worse": _pooled(
            damaged, lambda each: each.error_after > 1.1 * each.error_before
        ),
        **{f"Spoiled by a painter that {kind}": hits(kind) for kind in SPOILERS if kind in kinds},
        "Sound photos that `generate` would repaint": share_interval([each.gated for each in sound]),
        "Damaged photos that it would": _pooled(damaged, lambda each: each.gated),
        "Repaints of a sound photo": f"{sum(each.repaints for each in sound) / max(len(sound), 1):.2f}",
    }


def report(trials: Sequence[Trial]) -> str:
    """A Markdown table, with a column for each shift of the confidences."""
    shifts = dict.fromkeys(each.shift for each in trials)
    columns = [_column([each for each in trials if each.shift == shift]) for shift in shifts]
    heads = [f"Confidences raised by {shift:g}" if shift else "As the model gives them" for shift in shifts]
    return table(["", *heads], [[name, *(column[name] for column in columns)] for name in columns[0]])
