"""Counts what a reader leaves out of a file, and why."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hoifast.errors import InputError, Option

log = logging.getLogger(__name__)

TOLERATED = 0.05  # published data sets have a few faulty entries; more than this is a fault of the whole file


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
        if self.counts.total() > TOLERATED * total:
            raise InputError(
                f"{self._summary(total, 'cannot be used')}: ", *remedy or ["correct or remove them"]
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
