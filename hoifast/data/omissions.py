"""Counts what a reader leaves out of a file, and why."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hoifast.errors import InputError

log = logging.getLogger(__name__)

TOLERATED = 0.05  # published data sets have a few faulty entries; more than this is a fault of the whole file


class Unusable(InputError):
    """One entry cannot be used. `cause` is the same for entries with the same fault; `value` is its own."""

    def __init__(self, cause: str, value: str = "") -> None:
        super().__init__(f"{cause} ({value:.80})" if value else cause)
        self.cause, self.value = cause, value[:80]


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

    def notes(self, total: int) -> list[str]:
        """A line to show, if any of the `total` entries is left out. Too many are refused."""
        if not (count := self.counts.total()):
            return []
        commonest = self.counts.most_common(3)
        causes = [f"{n:,} because {cause} (first at {self.first_places[cause]})" for cause, n in commonest]
        if others := count - sum(n for _, n in commonest):
            causes.append(f"{others:,} for other causes")
        summary = f"{count:,} of the {total:,} {self.noun} in {self.path}"
        if count > TOLERATED * total:
            raise InputError(f"{summary} cannot be used, {'; '.join(causes)}: correct or remove them")
        return [f"{summary} are left out, {'; '.join(causes)}."]

    def report(self, total: int) -> None:
        """Logs the `notes`."""
        for note in self.notes(total):
            log.warning(note)
