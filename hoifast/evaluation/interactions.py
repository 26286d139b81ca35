"""What an image is meant to show: one of HICO-DET's categories, or one of the user's own."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from hoifast.data.categories import CATEGORIES, SPLITS, gerund, object_key, prompt_for
from hoifast.errors import InputError
from hoifast.evaluation.tables import Row, on_line, read_table
from hoifast.perception.naming import words


@dataclass(frozen=True)
class Interaction:
    verb: str  # "sit_on"
    object: str  # "dining table"
    prompt: str

    @staticmethod
    def of(verb: str, object: str, prompt: str = "") -> "Interaction":
        if not words(verb) or not words(object):
            raise InputError(f"a category needs a verb and an object, not {verb!r:.40} and {object!r:.40}")
        if known := _known(_spelling(f"{verb} {object}")):
            return replace(known, prompt=prompt or known.prompt)
        verb, object = "_".join(verb.lower().split()), " ".join(object.lower().replace("_", " ").split())
        return Interaction(verb, object, prompt or prompt_for([verb], object))

    @cached_property
    def name(self) -> str:
        """Its folder. Letters, digits and underscores cannot lead elsewhere, and 60 of them fit in a name."""
        return "_".join(words(self.label))[:60]

    @cached_property
    def key(self) -> tuple[str, str]:
        """The same however the verb is inflected, and under each usual name of the object."""
        return gerund(self.verb), object_key(self.object)

    @property
    def label(self) -> str:
        return f"{self.verb.replace('_', ' ')} {self.object}"


def _spelling(text: str) -> tuple[str, ...]:
    return tuple(word for word in words(text) if word not in ("a", "an", "the"))


HICO = tuple(Interaction(each.verb, each.object, each.prompt) for each in CATEGORIES)
IN_SPLIT = {split: [HICO[each.id - 1] for each in CATEGORIES if split in each.splits] for split in SPLITS}
_NEXT = {each.name: following.name for each, following in pairwise(HICO)}
_SPELLINGS = {
    _spelling(text): each
    for each in HICO
    for text in (each.label, *map(each.prompt.removeprefix, ("", "a photo of", "a photo of a person")))
}


def recognise(name: str) -> Interaction | None:
    """The HICO-DET category that a folder or file is named after, by its verb and object or by its prompt."""
    return _known(tuple(word for word in _spelling(name) if not word.isdigit()))


def _known(spelling: tuple[str, ...]) -> Interaction | None:
    """As it is spelled, or with its first word as a gerund, which "rides" and "ride" share."""
    inflected = (*gerund(spelling[0]).split(), *spelling[1:]) if spelling else ()
    return _SPELLINGS.get(spelling) or _SPELLINGS.get(inflected)


def from_row(row: Row) -> Interaction | None:
    """By the columns `verb` and `object`, or else `hoi_id`."""
    if "verb" in row or "object" in row:
        return Interaction.of(row.get("verb", ""), row.get("object", ""))
    return by_id(row["hoi_id"]) if "hoi_id" in row else None


def by_id(text: str) -> Interaction:
    number = text.removesuffix(".0")  # as pandas writes a column with gaps
    if not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= len(HICO)):
        raise InputError(f"hoi_id should be from 1 to {len(HICO)}, not {number!r:.40}")
    return HICO[int(number) - 1]


def is_off_by_one(stated: Interaction | None, meant: Interaction | None) -> bool:
    """Whether `stated` is what the id of `meant` gives if it counts from 0."""
    return bool(stated and meant and _NEXT.get(stated.name) == meant.name)


def written_prompt(row: Row) -> str:
    return row.get("prompt") or row.get("caption") or row.get("text", "")


def choose(
    splits: Iterable[str] = (), names: Iterable[str] = (), file: Path | None = None
) -> list[Interaction]:
    """All that is named. With nothing named, the three splits."""
    chosen = [each for split in splits for each in IN_SPLIT[split]] + [by_name(name) for name in names]
    if file is not None:
        chosen += _read(file)
    return list(dict.fromkeys(chosen or [each for split in IN_SPLIT.values() for each in split]))


def by_name(name: str) -> Interaction:
    """One of HICO-DET's, or VERB:OBJECT."""
    verb, colon, thing = name.partition(":")
    if colon:
        return Interaction.of(verb, thing)
    if known := recognise(name):
        return known
    raise InputError(
        f"{name!r:.60} is none of HICO-DET's categories, such as ride_horse: write your own as VERB:OBJECT"
    )


def _read(file: Path) -> list[Interaction]:
    found = []
    for line, row in read_table(file, "verb", "object"):
        with on_line(file, line):
            found.append(Interaction.of(row["verb"], row["object"], written_prompt(row)))
    if not found:
        raise InputError(f"{file} holds no categories: write a verb and an object on each line")
    return found
