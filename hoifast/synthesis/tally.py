"""The state of a data set, which is a function of its records in order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from hoifast.data.categories import Category
from hoifast.errors import counted
from hoifast.synthesis.draws import Draw, DrawOrder
from hoifast.synthesis.ledger import Record, Verdict


@dataclass
class Row:
    """The candidates of one category."""

    sources: set[str]  # its photos, less those that were skipped or have reached their limit
    verdicts: Counter[Verdict] = field(default_factory=Counter)  # skips are not among them
    used: set[str] = field(default_factory=set)  # the photos of its images that are still there
    attempts: int = 0  # the next draw that has no record yet
    failures: int = 0  # since the last success
    given_up: str | None = None  # why


class Tally:
    """A draw that is no longer wanted is never wanted again.

    So workers may run ahead of the tally. Their results are checked with `wants` in the order of the draws,
    which leaves exactly the records of a run that went one candidate at a time.
    """

    def __init__(self, order: DrawOrder) -> None:
        self.order, self.settings = order, order.settings
        self.rows = {category: Row(set(photos)) for category, photos in order.photos.items()}
        self.accepted = self.tried = self.deleted = 0
        self.skipped: dict[str, str] = {}  # the cause, by photo
        self.images_of: Counter[str] = Counter()  # accepted, by photo
        self.previews: Counter[Verdict] = Counter()

    @classmethod
    def forecast(cls, order: DrawOrder, count: int) -> "Tally":
        """The data set of `count` images that would result if every candidate were accepted."""
        tally = cls(order)
        for draw in islice(tally.wanted_draws(), count):
            tally._accept(tally.rows[draw.category], draw.image.name)
        return tally

    @property
    def given_up(self) -> dict[Category, str]:
        return {category: row.given_up for category, row in self.rows.items() if row.given_up}

    @property
    def photos_used(self) -> set[str]:
        return {photo for row in self.rows.values() for photo in row.used}

    def wants(self, category: Category, attempt: int, source: str) -> bool:
        row = self.rows[category]
        return attempt >= row.attempts and not row.given_up and source in row.sources

    def wanted_draws(self) -> Iterator[Draw]:
        draws = self.order.draws(lambda category: not self.rows[category].given_up)
        return (draw for draw in draws if self.wants(draw.category, draw.attempt, draw.image.name))

    def add(self, record: Record, *, is_usable: bool = False, is_deleted: bool = False) -> list[Category]:
        """Returns the categories that end with it. A skip no longer counts if its photo now `is_usable`."""
        row, source = self.rows[record.category], record.source
        row.attempts = record.attempt + 1
        self.previews[record.verdict] += record.has_preview
        if record.verdict == "accepted":
            return self._accept(row, source, is_deleted)
        if record.verdict == "skipped":
            if is_usable:
                return []
            self.skipped[source] = record.cause or ""
            return self._retire(source)
        self.tried += 1
        row.verdicts[record.verdict] += 1
        row.failures += 1
        if row.failures < self.settings.give_up:
            return []
        threshold = f" (the threshold: {record.cause})" if record.cause else ""
        row.given_up = f"{row.failures} rejected in a row, the last for: {record.verdict}{threshold}"
        return [record.category]

    def _accept(self, row: Row, source: str, is_deleted: bool = False) -> list[Category]:
        self.tried += 1
        self.accepted += 1
        self.deleted += is_deleted
        self.images_of[source] += 1
        row.verdicts["accepted"] += 1
        row.failures = 0
        if not is_deleted:
            row.used.add(source)
        return self._retire(source) if self.images_of[source] == self.settings.max_per_source else []

    def _retire(self, source: str) -> list[Category]:
        """Takes a photo out of use. Returns the categories that have none left."""
        ended = []
        for category, row in self.rows.items():
            row.sources.discard(source)
            if not row.sources and not row.given_up:
                is_full = bool(self.order.photos[category] - self.skipped.keys())
                limit = f"each of its usable photos has made {counted(self.settings.max_per_source, 'image')}"
                row.given_up = limit if is_full else "none of its source images can be used"
                ended.append(category)
        return ended
