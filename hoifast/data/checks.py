"""The checks that all readers of annotations share, and the count of the entries that fail them."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from hoifast.boxes import Box, area, overlap
from hoifast.errors import InputError, Message, Option

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_UNUSABLE = 0.05  # of a file's entries. Published data sets have a few faulty ones
BAD_IMAGES_REMEDY = Message("correct ", Option("images"), ", or raise ", Option("max_bad"), " to go on")


class Unusable(InputError):
    """One entry cannot be used. `cause` is the same for entries with the same fault; `value` is its own."""

    def __init__(self, cause: str, value: str = "") -> None:
        super().__init__(f"{cause} ({value:.200})" if value else cause)
        self.cause, self.value = cause, value[:200]


class Omissions:
    def __init__(self, path: str | Path, noun: str) -> None:
        """`noun` is what the file lists, in the plural."""
        self.path, self.noun = path, noun
        self.counts: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}

    def add(self, cause: str, place: str) -> None:
        self.counts[cause] += 1
        self.first_places.setdefault(cause, place)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Counts the entry at `place` as left out if the block raises `Unusable`."""
        try:
            yield
        except Unusable as error:
            self.add(error.cause, f"{place}: {error.value}" if error.value else place)

    def check(self, total: int, *remedy: str | Option) -> None:
        """Refuses the file if too many of its `total` entries are left out."""
        if self.counts.total() > MAX_UNUSABLE * total:
            raise InputError(
                self._summary(total, "cannot be used"), ": ", *remedy or ["correct or remove them"]
            )

    def notes(self, total: int) -> list[str]:
        """Does `check`, and returns a line to show if anything is left out."""
        self.check(total)
        return [f"{self._summary(total, 'are left out')}."] if self.counts else []

    def report(self, total: int) -> None:
        """Logs the `notes`."""
        for note in self.notes(total):
            log.warning(note)

    def _summary(self, total: int, outcome: str) -> str:
        count, commonest = self.counts.total(), self.counts.most_common(3)
        causes = [f"{n:,} because {cause} (first at {self.first_places[cause]})" for cause, n in commonest]
        if others := count - sum(n for _, n in commonest):
            causes.append(f"{others:,} for other causes")
        return f"{count:,} of the {total:,} {self.noun} in {self.path} {outcome}, {'; '.join(causes)}"


def validated(kind: type[T], content: Any, path: str | Path, wanted: str, field: str | None = None) -> T:
    """The JSON `content` of the file at `path` as a `kind`. `wanted` describes a right file."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the top level"
        cause = f"{path} is malformed at {place} ({fault['msg'].lower()})"
        raise InputError(f"{cause}: give {wanted}", field=field) from None


def image_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    """Labelling tools write null or 0 for an image that they never opened."""
    size = int(width or 0), int(height or 0)
    return size if min(size) > 0 else None


def checked_box(box: Box, size: tuple[int, int] | None, layout: str) -> Box:
    """`box`, unless it is evidently not in pixels of an image of `size`, laid out as `layout` says."""
    if not math.isfinite(sum(box)):
        raise Unusable("a box is not finite")
    if max(box) < 2:
        raise Unusable("a box is in fractions of the image, not in pixels")
    if size and overlap(box, (0, 0, *size)) < area(box) / 2:
        raise Unusable(f"a box lies mostly outside its image, so it may not be {layout}")
    return box
