"""HOIF's input: what an HOI detector found, read from a CSV file."""

import math
from collections.abc import Sequence
from pathlib import Path

from hoifast.errors import InputError
from hoifast.evaluation.folders import ImageSet
from hoifast.evaluation.interactions import HICO, from_row
from hoifast.evaluation.tables import on_line, read_table
from hoifast.files import inside

DETECTIONS = "detections.csv"


def read_confidences(file: Path, folder: Path, sets: Sequence[ImageSet]) -> dict[Path, dict[str, float]]:
    """By a set's folder and an entry's name, the highest score of the entry's own category, or 0.

    The file names pictures relative to `folder`. Those that it never mentions are left out, and so is a set
    of which it mentions none.
    """
    entries = {each.folder / entry.name: (each.folder, entry) for each in sets for entry in each.entries}
    found: dict[Path, dict[str, float]] = {}
    named: dict[str, str] = {}
    for line, row in read_table(file, "file_name", "score"):
        with on_line(file, line):
            path, category, score = inside(folder, row["file_name"]), from_row(row), _score(row["score"])
            if category is None:
                raise InputError("it names no category: give a verb and an object, or a hoi_id")
            if path not in entries and not path.is_file():
                raise InputError(f"there is no picture {path}: give names relative to {folder}")
        named[category.name] = category.label
        if path in entries:
            home, entry = entries[path]
            scores = found.setdefault(home, {})
            scores[entry.name] = max(
                score * (entry.category_name == category.name), scores.get(entry.name, 0)
            )
    known = {each.name for each in HICO} | {entry.category_name for _, entry in entries.values()}
    if named and known.isdisjoint(named):  # every picture would score 0
        raise InputError(
            f"{file} names no category of HICO-DET or of the pictures, but {min(named.values())!r:.60} "
            "and the like: write the verb and the object as in ride,horse"
        )
    return found


def _score(text: str) -> float:
    try:
        score = float(text.replace(",", "."))  # under 1, a comma can only be a decimal one
    except ValueError:
        score = math.nan
    if not 0 <= score <= 1:
        raise InputError(f"the score should be a number from 0 to 1, not {text!r:.40}")
    return score
