"""A data set's ledger: what became of each candidate, one JSON record a line."""

import codecs
import os
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hoifast.boxes import Box
from hoifast.data.categories import CATEGORIES, Category
from hoifast.data.hico import Labelled, Pair
from hoifast.errors import InputError

Verdict = Literal[
    "accepted",
    "no person",
    "person outside the mask",
    "only a bystander",
    "no object",
    "wrong action",
    "object unknown to the detector",
    "verb unknown to the scorer",
    "flagged by the safety checker",
    "not finite",
    "skipped",  # its source image cannot be used
]
StoredPair = tuple[Box, Box, int]  # the person, the object and the category's id
_CHECKSUM = re.compile(rb',"checksum":(\d{1,10})\}$')


def stored(pairs: Iterable[Pair]) -> tuple[StoredPair, ...]:
    return tuple((pair.person, pair.object, pair.category.id) for pair in pairs)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    category_id: int = Field(ge=1, le=len(CATEGORIES))
    attempt: int
    source: str
    boxes: tuple[Box, ...]  # what was repainted: the source's person and object, then the new layout, if any
    prompt: str
    seed: int
    verdict: Verdict
    cause: str | None = None  # of a skip, or the threshold that a rejected one missed
    # By "person", "object" and "verb". Where pairs were found, their lowest; else the best detection's.
    scores: dict[str, float] = {}
    has_preview: bool = False  # a few of each kind of rejection are kept for the summary

    # Only where it was accepted:
    file_name: str | None = None
    size: tuple[int, int] | None = None
    made: tuple[StoredPair, ...] = ()  # from the detections
    kept: tuple[StoredPair, ...] = ()  # the source's other pairs

    @property
    def category(self) -> Category:
        return CATEGORIES[self.category_id - 1]

    @property
    def labelled(self) -> Labelled:
        """The new pairs come first, because QPIC and GEN-VLKT drop the boxes past their number of queries."""
        assert self.file_name
        made = sorted(self.made, key=lambda pair: pair[2] != self.category_id)  # `evaluate` reads the first
        pairs = (Pair(person, thing, CATEGORIES[id - 1]) for person, thing, id in (*made, *self.kept))
        return Labelled(self.file_name, tuple(pairs), self.size)


class Ledger:
    """Each line ends in a CRC-32 of the records so far, so one that is changed, moved or lost is noticed.

    Lines of format version 1 have none. A last line with no line break is a killed run's, and does not count.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksum = 0

    def __iter__(self) -> Iterator[Record]:
        return (record for record, _, _ in self._lines())

    def reopen(self) -> None:
        """Prepares it for `append`."""
        last = deque(self._lines(), maxlen=1)
        self._checksum, end = last[0][1:] if last else (0, 0)
        with self.path.open("ab") as file:
            file.truncate(end)

    def append(self, record: Record) -> None:
        text = record.model_dump_json(exclude_defaults=True).encode()
        self._checksum = zlib.crc32(text, self._checksum)
        with self.path.open("ab") as file:
            file.write(b'%s,"checksum":%d}\n' % (text[:-1], self._checksum))
            file.flush()
            os.fsync(file.fileno())

    def _lines(self) -> Iterator[tuple[Record, int, int]]:
        """Each record, the checksum up to it, and where its line ends."""
        if not self.path.exists():
            return
        checksum, end, has_checksums = 0, 0, False
        attempts: dict[int, int] = {}
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                end += len(line)
                text = line.removeprefix(codecs.BOM_UTF8).strip()
                if not text or not line.endswith(b"\n"):
                    continue
                if found := _CHECKSUM.search(text):
                    text, has_checksums = text[: found.start()] + b"}", True
                checksum = zlib.crc32(text, checksum)
                record = None
                if int(found[1]) == checksum if found else not has_checksums:
                    with suppress(ValidationError):
                        record = Record.model_validate_json(text)
                if record is None or record.attempt <= attempts.get(record.category_id, -1):
                    cause = f"line {number} of {self.path} is damaged, or one before it is missing"
                    raise InputError(f"{cause}: restore it from a copy", field="output")
                attempts[record.category_id] = record.attempt
                yield record, checksum, end
