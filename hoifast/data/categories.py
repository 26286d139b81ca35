"""HICO-DET's interaction categories, their prompts, and the splits of SA-HOI's benchmark."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

NO_INTERACTION = "no_interaction"
_SPLIT_MARKS = {"A": "human-animal", "O": "human-object", "H": "human-human"}
SPLITS = tuple(_SPLIT_MARKS.values())

_GERUNDS = {"control": "controlling", "wave": "waving at"}  # that no rule of spelling gives
_NO_ARTICLE = {"broccoli", "scissors", "skis"}
# Detectors trained on COCO do not all use COCO's own names. The first four are Pascal VOC's.
_OBJECT_ALIASES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
    "doughnut": "donut",
}


@dataclass(frozen=True)
class Category:
    id: int  # 1…600
    verb: str
    object: str
    train_pairs: int  # in HICO-DET's training set
    splits: tuple[str, ...]

    @property
    def prompt(self) -> str:
        return prompt_for([self.verb], self.object)


def _read_table() -> tuple[tuple[Category, ...], dict[str, int]]:
    categories: list[Category] = []
    coco_ids = {}
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if not line.startswith("#"):
            name, coco_id, verbs = line.split(" | ")
            coco_ids[name] = int(coco_id)
            for verb, pairs, *marks in map(str.split, verbs.split(", ")):
                splits = tuple(_SPLIT_MARKS[mark] for mark in marks)
                categories.append(Category(len(categories) + 1, verb, name, int(pairs), splits))
    return tuple(categories), coco_ids


CATEGORIES, COCO_IDS = _read_table()
VERBS = tuple(sorted({category.verb for category in CATEGORIES}))
OBJECTS = tuple(sorted(COCO_IDS))
_BY_NAME = {(category.verb, category.object): category for category in CATEGORIES}


def find(verb: str, object: str) -> Category | None:
    """Spaces and underscores are alike."""
    return _BY_NAME.get((verb.replace(" ", "_"), object.replace("_", " ")))


def prompt_for(verbs: Sequence[str], object: str) -> str:
    """Names every verb: "a photo of a person riding and sitting on a bicycle"."""
    *others, last = [gerund(verb) for verb in dict.fromkeys(verbs) if verb != NO_INTERACTION] or ["and"]
    action = f"{', '.join(others)} and {last}" if others else last
    article = "" if object in _NO_ARTICLE else "an " if object[0] in "aeiou" else "a "
    return f"a photo of a person {action} {article}{object}"


def object_key(name: str) -> str:
    """One key for each spelling of an object: "Dining table" and "diningtable", "sofa" and "couch"."""
    letters = "".join(filter(str.isalnum, name.lower()))
    return _OBJECT_ALIASES.get(letters, letters)


def gerund(verb: str) -> str:
    """Of "sit_on", "sits on" or "sitting on"."""
    head, *rest = re.split("[_ ]", verb)
    if re.search("[aeiouy].*ing$", head):  # juggling is one already, and swing is not
        return " ".join([head, *rest])
    head = re.sub(r"(?<=..)ies$", "y", head)  # carries, but not ties
    head = re.sub(r"(?:(?<=ch|sh|ss|zz)|(?<=[xo]))es$|(?<![su])s$", "", head)
    stem = re.sub(r"^([^aeiou]+[aeiou])([^aeiouwxy])$", r"\1\2\2", head)  # one short syllable: sit, stir
    stem = re.sub(r"(?<=[^e])e$", "", re.sub("ie$", "y", stem))
    return " ".join([_GERUNDS.get(head, stem + "ing"), *rest])
