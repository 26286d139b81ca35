"""HOIF's input: what an HOI detector found, from a CSV file or from SA-HOI's script for ADA-CM."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from hoifast.data.checks import Omissions, Unusable, validated
from hoifast.errors import InputError
from hoifast.evaluation.bootstrap import Values
from hoifast.evaluation.folders import ADA_CM_OUTPUT, Entry, ImageSet
from hoifast.evaluation.interactions import HICO, Interaction, from_row, is_off_by_one
from hoifast.evaluation.tables import composed, on_line, read_table
from hoifast.files import inside, load_json

DETECTIONS = "detections.csv"
SCRIPT_FLOOR = 0.1  # the authors' script leaves out the images whose summed score is no more than this


@dataclass
class _Found:
    """One detection in a hoid.json. Its boxes are not needed."""

    verb: str
    object_name: str
    score: float


class Detections:
    """For each picture of `sets`, the scores of the detections of its own category."""

    def __init__(self, sets: Sequence[ImageSet]) -> None:
        self.notes: list[str] = []
        self._entries = {each.folder / entry.name: entry for each in sets for entry in each.entries}
        self._sets = sets
        self._scores: dict[Path, list[float]] = {}  # of the pictures that some file names
        self._seen: set[Path] = set()  # those that the detector ran on, whether it found anything or not
        keys = [each.key for each in (*HICO, *(e.category for e in self._entries.values())) if each]
        self._verbs, self._objects = map(set, zip(*keys, strict=True))

    def covers(self, images: ImageSet) -> bool:
        return any(images.folder / entry.name in self._seen for entry in images.entries)

    def notes_on(self, images: ImageSet) -> Iterator[str]:
        """The images that the detector may have missed."""
        paths = {images.folder / entry.name: entry for entry in images.entries}
        seen = (path for path, entry in paths.items() if entry.category and path in self._seen)
        if unnamed := [path for path in seen if path not in self._scores]:
            yield (
                f"no detection names {len(unnamed):,} of the images, so their HOIF is 0. If the detector has "
                "not seen them, run it again."
            )
        if self.covers(images) and (unseen := paths.keys() - self._seen):
            yield f"HOIF leaves out {len(unseen):,} of the images, which have no {ADA_CM_OUTPUT}."

    def values(self, images: ImageSet, entries: Sequence[Entry]) -> Values:
        """HOIF as the paper defines it, and as its authors' script computes it."""
        paths = [images.folder / entry.name for entry in entries]
        if not entries or not entries[0].category or not self._seen.issuperset(paths):
            return {}
        scores = [self._scores.get(path) or [0.0] for path in paths]
        sums = np.array(list(map(sum, scores)))
        return {
            "hoif": np.array(list(map(max, scores))),
            "hoif_script": np.where(sums > SCRIPT_FLOOR, sums, np.nan),
        }

    def read_csv(self, file: Path, folder: Path) -> None:
        """The file names pictures relative to `folder`. It covers each set of which it names a picture."""
        omissions, total, own, from_zero = Omissions(file, "detections"), 0, 0.0, 0.0
        on_disk = {composed(str(path)): path for path in self._entries}
        for line, row in read_table(file, "file_name", "score"):
            total += 1
            with on_line(file, line), omissions.at(f"line {line}"):
                path, category, score = inside(folder, row["file_name"]), from_row(row), _score(row["score"])
                path = on_disk.get(composed(str(path)), path)
                if category is None:
                    raise InputError("it names no category: give a verb and an object, or a hoi_id")
                if path not in self._entries and not path.is_file():
                    raise Unusable(f"there is no such picture in {folder}", row["file_name"])
                own += score * self._add(path, category, score)
                if "verb" not in row and path in self._entries:
                    from_zero += score * is_off_by_one(category, self._entries[path].category)
        if not total:
            raise InputError(f"{file} holds no detections: write one on each line")
        if from_zero > 3 * own:
            raise InputError(
                f"hoi_id in {file} is mostly one less than that of the picture's category: count from 1 to "
                "600, or give the columns verb and object"
            )
        self.notes += omissions.notes(total)
        for each in self._sets:
            if (paths := {each.folder / entry.name for entry in each.entries}) & self._scores.keys():
                self._seen |= paths

    def read_ada_cm(self, images: ImageSet) -> None:
        """Each category's folder may have a hoid.json, whose keys are paths on the machine that wrote it."""
        beside: dict[Path, list[Path]] = defaultdict(list)
        for entry in images.entries:
            beside[(images.folder / entry.name).with_name(ADA_CM_OUTPUT)].append(images.folder / entry.name)
        omissions, total = Omissions(f"the {ADA_CM_OUTPUT} files of {images.folder}", "detections"), 0
        for file in filter(Path.is_file, beside):
            content = validated(dict[str, list[_Found]], load_json(file), file, "what inference2.py writes")
            self._seen.update(beside[file])
            for name, found in content.items():
                path = file.with_name(PurePosixPath(name).name or "?")
                self._scores.setdefault(path, [])
                for each in found:
                    total += 1
                    with omissions.at(f"{file.parent.name}/{path.name}"):
                        if not path.is_file():
                            raise Unusable("there is no such picture")
                        self._add(path, Interaction.of(each.verb, each.object_name), _score(str(each.score)))
        self.notes += omissions.notes(total)

    def _add(self, path: Path, category: Interaction, score: float) -> bool:
        """Returns whether it is of the picture's own category."""
        verb, object = category.key
        if verb not in self._verbs or object not in self._objects:
            kind = "object" if verb in self._verbs else "verb"
            raise Unusable(f"neither HICO-DET nor any picture has its {kind}", category.label)
        entry, scores = self._entries.get(path), self._scores.setdefault(path, [])
        if is_own := bool(entry and entry.category and entry.category.key == category.key):
            scores.append(score)
        return is_own


def _score(text: str) -> float:
    try:
        score = float(text.replace(",", "."))  # under 1, a comma can only be a decimal one
    except ValueError:
        score = math.nan
    if not 0 <= score <= 1:
        raise Unusable("the score is not a number from 0 to 1", text)
    return score
