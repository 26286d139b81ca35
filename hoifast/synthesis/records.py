"""What became of one candidate. A data set's ledger has one record a line."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from hoifast.boxes import Box
from hoifast.data.categories import CATEGORIES, Category
from hoifast.data.hico import Labelled, Pair

Verdict = Literal[
    "accepted",
    "no person",
    "person outside the mask",
    "only a bystander",
    "no object",
    "object unknown to the detector",
    "flagged by the safety checker",
    "not finite",
    "skipped",  # its source image cannot be used
]
StoredPair = tuple[Box, Box, int]  # the person, the object and the category's id


def stored(pairs: Iterable[Pair]) -> tuple[StoredPair, ...]:
    return tuple((pair.person, pair.object, pair.category.id) for pair in pairs)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    category_id: int
    attempt: int
    source: str
    boxes: tuple[Box, Box]  # the source's person and object, which were repainted
    prompt: str
    seed: int
    verdict: Verdict
    cause: str | None = None  # of a skip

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
        pairs = (Pair(person, thing, CATEGORIES[id - 1]) for person, thing, id in self.made + self.kept)
        return Labelled(self.file_name, tuple(pairs), self.size)
