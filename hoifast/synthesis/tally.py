"""The state of a data set, which is a function of its records in order."""

from collections import Counter
from dataclasses import dataclass, field

from hoifast.data.categories import Category
from hoifast.synthesis.plan import Plan
from hoifast.synthesis.records import Record, Verdict


@dataclass
class Row:
    """The candidates of one category."""

    sources: set[str]  # its source images, less those that were skipped
    verdicts: Counter[Verdict] = field(default_factory=Counter)  # skips are not among them
    attempts: int = 0  # the draws before this one are settled
    failures: int = 0  # since the last success
    given_up: str | None = None  # why


class Tally:
    """Once a draw is not wanted, it never is again.

    So work may run ahead on an old state: it only tries too much, and asking again as each result's turn
    comes leaves exactly the records of a run that went one candidate at a time.
    """

    def __init__(self, plan: Plan, give_up: int) -> None:
        self.plan, self.give_up = plan, give_up
        self.rows = {
            category: Row({image.name for image, _ in sources}) for category, sources in plan.sources.items()
        }
        self.accepted = self.tried = 0
        self.skipped: dict[str, str] = {}  # the cause, by source image

    def is_open(self, category: Category) -> bool:
        return not self.rows[category].given_up

    def wants(self, category: Category, attempt: int, source: str) -> bool:
        row = self.rows[category]
        return attempt >= row.attempts and not row.given_up and source not in self.skipped

    def add(self, record: Record) -> list[Category]:
        """Returns the categories that are given up with it."""
        row = self.rows[record.category]
        row.attempts = record.attempt + 1
        if record.verdict == "skipped":
            return self._skip(record.source, record.cause or "")
        self.tried += 1
        row.verdicts[record.verdict] += 1
        row.failures = 0 if record.verdict == "accepted" else row.failures + 1
        self.accepted += record.verdict == "accepted"
        if row.failures < self.give_up:
            return []
        row.given_up = f"{row.failures} rejected in a row, the last for: {record.verdict}"
        return [record.category]

    @property
    def given_up(self) -> dict[Category, str]:
        return {category: row.given_up for category, row in self.rows.items() if row.given_up}

    def _skip(self, source: str, cause: str) -> list[Category]:
        self.skipped[source] = cause
        closed = []
        for category, row in self.rows.items():
            row.sources.discard(source)
            if not row.sources and not row.given_up:
                row.given_up = "none of its source images can be used"
                closed.append(category)
        return closed
