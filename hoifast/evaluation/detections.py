"""HOIF's input: what an HOI detector found, read from a CSV file."""

import math
from collections.abc import Sequence
from pathlib import Path

from ..data.files import inside
from ..errors import InputError
from .folders import ImageSet
from .interactions import from_row
from .tables import on_line, read_table

DETECTIONS = "detections.csv"


def read_confidences(file: Path, folder: Path, sets: Sequence[ImageSet]) -> dict[Path, dict[str, float]]:
    """By a set's folder and an entry's name, the highest score of the entry's own category.

    The file names pictures relative to `folder`. A set that it never mentions was not looked at, and is left
    out.
    """
    entries = {each.folder / entry.name: (each.folder, entry) for each in sets for entry in each.entries}
    found: dict[Path, dict[str, float]] = {}
    for line, row in read_table(file, "file_name", "score"):
        with on_line(file, line):
            path, category, score = inside(folder, row["file_name"]), from_row(row), _score(row["score"])
            if category is None:
                raise InputError("it names no category: give a verb and an object, or a hoi_id")
            if path not in entries and not path.is_file():
                raise InputError(f"there is no picture {path}: give names relative to {folder}")
        if path in entries:
            home, entry = entries[path]
            scores = found.setdefault(home, {})
            if entry.category and entry.category.name == category.name:
                scores[entry.name] = max(score, scores.get(entry.name, 0))
    return found


def _score(text: str) -> float:
    try:
        score = float(text.replace(",", "."))  # under 1, a comma can only be a decimal one
    except ValueError:
        score = math.nan
    if not 0 <= score <= 1:
        raise InputError(f"the score should be a number from 0 to 1, not {text!r:.40}")
    return score
