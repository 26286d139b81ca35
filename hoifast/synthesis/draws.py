"""What to try, and in which order. It follows from the annotations and the settings alone."""

import hashlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from hoifast.boxes import area
from hoifast.data.categories import NO_INTERACTION, Category
from hoifast.data.hico import Labelled, Pair
from hoifast.errors import InputError, Option
from hoifast.synthesis.settings import BY_NAME, SamplingName, Settings

_POWERS: dict[SamplingName, int] = {"inverse": -1, "balanced": 0, "uniform": 1}  # of a category's pairs


class SourcePair(NamedTuple):
    image: Labelled
    pair: Pair


@dataclass(frozen=True, slots=True)
class Draw:
    """One candidate: `pair` is painted out of `image`, and a new pair of `category` is painted in."""

    category: Category
    image: Labelled
    pair: Pair
    example: SourcePair | None  # whose verbs and layout it takes: `pair` itself, unless the photo is borrowed
    is_varied: bool  # whether the example's layout is mirrored, scaled and shifted
    attempt: int  # among its category's draws, from 0
    seed: int


def random_bits(*key: str | int) -> int:
    """64 bits. A hash, unlike a library's generator, gives the same ones in every release."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest())


class DrawOrder:
    def __init__(self, images: Sequence[Labelled], settings: Settings) -> None:
        self.images, self.settings = images, settings
        self.before = Counter(pair.category for image in images for pair in image.pairs)
        own: dict[Category, list[SourcePair]] = defaultdict(list)
        by_object: dict[str, dict[str, SourcePair]] = defaultdict(dict)  # one pair of each photo
        for image in images:
            for pair in image.pairs:
                if pair.category.object != "person" and min(area(pair.person), area(pair.object)) >= 1:
                    own[pair.category].append(SourcePair(image, pair))
                    by_object[pair.category.object].setdefault(image.name, SourcePair(image, pair))

        self.own = {category: own[category] for category in self._chosen(list(own))}  # the rarest first
        self.borrowed: dict[Category, list[SourcePair]] = {}
        self.photos: dict[Category, set[str]] = {}
        for category, pairs in self.own.items():
            names = {image.name for image, _ in pairs}
            donors = by_object[category.object] if len(names) < settings.borrow_below else {}
            self.borrowed[category] = [each for name, each in donors.items() if name not in names]
            self.photos[category] = names | donors.keys()
            if not self.photos[category]:
                raise InputError(
                    Option("category"),
                    f" names {category.verb} {category.object}, and no photo can be repainted for it. It "
                    "needs a pair of its own, or to borrow one of its object. Two people are never drawn",
                )
        self.names = sorted(set().union(*self.photos.values()))
        weights = {each: max(self.before[each], 1) ** _POWERS[settings.sampling] for each in self.own}
        total = math.fsum(weights.values())
        self.shares = {category: weight / total for category, weight in weights.items()}

    def draws(self, is_open: Callable[[Category], bool] = lambda _: True) -> Iterator[Draw]:
        """Independent draws by `shares`, until no category is open.

        Each category is a Poisson process with its share as its rate, and the draws are their arrivals in
        order of time. So closing a category, early or late, changes no draw of the others, nor their order.
        """
        streams = (self._arrivals(category, is_open) for category in self.own)
        return (draw for _, draw in heapq.merge(*streams, key=lambda arrival: arrival[0]))

    def _chosen(self, present: list[Category]) -> list[Category]:
        settings = self.settings
        chosen = [BY_NAME[name] for name in settings.category] or [
            each for each in present if settings.with_no_interaction or each.verb != NO_INTERACTION
        ]
        if not chosen:
            raise InputError(Option("annotations"), " holds no pair of a person who interacts with an object")
        limit = settings.rare_below or math.inf
        if not (rare := [each for each in chosen if self.before[each] < limit]):
            cause = f"every category that can be drawn has {limit} or more pairs"
            raise InputError(f"{cause}: raise ", Option("rare_below"), field="rare_below")
        return sorted(rare, key=lambda each: (self.before[each], each.id))

    def _arrivals(
        self, category: Category, is_open: Callable[[Category], bool]
    ) -> Iterator[tuple[float, Draw]]:
        time = 0.0
        for attempt, (source, example, is_reused) in enumerate(self._sources(category)):
            if not is_open(category):
                return
            uniform = (self._bits("time", category.id, attempt) + 1) / 2**64
            time -= math.log(uniform) / self.shares[category]
            seed = self._bits("seed", category.id, attempt) >> 11  # 53 bits, which every JSON reader keeps
            is_varied = is_reused and self.settings.vary_layout
            yield time, Draw(category, *source, example, is_varied, attempt, seed)

    def _sources(self, category: Category) -> Iterator[tuple[SourcePair, SourcePair | None, bool]]:
        """Endlessly: a pair to paint over, the example, and whether that has been used before.

        A round uses each of the category's own pairs once, and borrows photos up to `borrow_below`.
        """
        own, donors = self.own[category], self.borrowed[category]
        lacking = min(self.settings.borrow_below - len({image.name for image, _ in own}), len(donors))
        borrowed = (each for turn in count() for each in self._shuffled(donors, "borrow", category.id, turn))
        for turn in count():
            examples = self._shuffled(own, "order", category.id, turn)
            yield from ((each, each, turn > 0) for each in examples)
            for index, donor in enumerate(islice(borrowed, max(lacking, 0))):
                yield donor, examples[index % len(examples)] if examples else None, True

    def _shuffled(self, pairs: list[SourcePair], *key: str | int) -> list[SourcePair]:
        return [pairs[k] for k in sorted(range(len(pairs)), key=lambda k: self._bits(*key, k))]

    def _bits(self, *key: str | int) -> int:
        return random_bits(self.settings.seed, *key)
