"""What to try, and in which order. It follows from the annotations and the seed alone."""

import hashlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from hoifast.boxes import area
from hoifast.data.categories import Category
from hoifast.data.hico import Labelled, Pair
from hoifast.errors import InputError
from hoifast.synthesis.settings import SamplingName, Settings

_POWERS: dict[SamplingName, int] = {"inverse": -1, "balanced": 0, "uniform": 1}  # of a category's pairs


@dataclass(frozen=True, slots=True)
class Draw:
    """One candidate: a source pair to repaint."""

    image: Labelled
    pair: Pair
    attempt: int  # among its category's draws, from 0
    seed: int


class Plan:
    def __init__(self, images: Sequence[Labelled], settings: Settings) -> None:
        self.images, self.seed = images, settings.seed
        self.before = Counter(pair.category for image in images for pair in image.pairs)
        limit = settings.rare_below or math.inf
        sources = defaultdict(list)
        for image in images:
            for pair in image.pairs:
                wanted = pair.category.object != "person" and self.before[pair.category] < limit
                if wanted and min(area(pair.person), area(pair.object)) >= 1:
                    sources[pair.category].append((image, pair))
        if not sources and settings.rare_below:
            raise InputError(f"no category has fewer than {limit} pairs and can be drawn: raise --rare-below")
        if not sources:
            raise InputError("the annotations hold no pair of a person and an object: give others")
        self.sources: dict[Category, list[tuple[Labelled, Pair]]] = dict(
            sorted(sources.items(), key=lambda entry: (self.before[entry[0]], entry[0].id))  # rarest first
        )
        self.names = sorted({image.name for pairs in sources.values() for image, _ in pairs})
        weights = {category: self.before[category] ** _POWERS[settings.sampling] for category in self.sources}
        total = math.fsum(weights.values())
        self.shares = {category: weight / total for category, weight in weights.items()}

    def draws(self, is_open: Callable[[Category], bool] = lambda _: True) -> Iterator[Draw]:
        """Independent draws by `shares`, until no category is open.

        Each category is a Poisson process with its share as its rate, and the draws are their arrivals in
        order of time. So closing a category, early or late, changes no draw of the others, nor their order.
        """
        streams = (self._arrivals(category, is_open) for category in self.sources)
        return (draw for _, draw in heapq.merge(*streams, key=lambda arrival: arrival[0]))

    def _arrivals(
        self, category: Category, is_open: Callable[[Category], bool]
    ) -> Iterator[tuple[float, Draw]]:
        time = 0.0
        for attempt, source in enumerate(self._shuffled(category)):
            if not is_open(category):
                return
            uniform = (self._bits("time", category.id, attempt) + 1) / 2**64
            time -= math.log(uniform) / self.shares[category]
            yield time, Draw(*source, attempt, seed=self._bits("seed", category.id, attempt) >> 11)

    def _shuffled(self, category: Category) -> Iterator[tuple[Labelled, Pair]]:
        """Every source pair is used once before any is used again."""
        sources = self.sources[category]
        for turn in count():
            keys = [self._bits("order", category.id, turn, index) for index in range(len(sources))]
            yield from (sources[index] for index in sorted(range(len(sources)), key=keys.__getitem__))

    def _bits(self, *place: str | int) -> int:
        """64 random bits. A hash, unlike a library's generator, gives the same ones in every release."""
        key = " ".join(map(str, (self.seed, *place)))
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
