"""GeCHO's filter, and the labels of a repainted image."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple, Self

from hoifast.boxes import Box, area, iou, overlap, union
from hoifast.data.categories import NO_INTERACTION, Category, prompt_for
from hoifast.data.hico import Pair, group_pairs
from hoifast.request import InpaintRequest
from hoifast.synthesis.draws import Draw
from hoifast.synthesis.layouts import transferred
from hoifast.synthesis.ledger import Verdict
from hoifast.synthesis.settings import Settings

INSIDE = 0.75  # a new person or object has more than this share of its box in the mask's box
SAME = 0.7  # a detection that has a higher IoU with a bystander or a better detection is that one
COVERED = 0.4  # a box is of something new if more than this share of it is repainted


class Detection(NamedTuple):
    score: float
    box: Box


def common(first: Box, second: Box) -> Box:
    """Where they have nothing in common, its area is 0."""
    (a1, b1, a2, b2), (x1, y1, x2, y2) = first, second
    return max(a1, x1), max(b1, y1), min(a2, x2), min(b2, y2)


def pixels(box: Box) -> tuple[int, int, int, int]:
    """The whole pixels that it touches."""
    return math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])


@dataclass(frozen=True)
class Target:
    """The pair to paint, in the place of a source pair among the other pairs of its image."""

    person: Box  # the source's, which are painted over
    object: Box
    categories: tuple[Category, ...]  # all that are true of the new person and object
    others: tuple[Pair, ...]
    layout: tuple[Box, ...] = ()  # if it moves: the new person's box and the object's, or one box for both

    @classmethod
    def of(cls, draw: Draw) -> Self:
        replaced = _couple(draw.pair, draw.image.pairs)
        others = tuple(each for each in draw.image.pairs if each not in replaced)
        together = _couple(draw.example.pair, draw.example.image.pairs) if draw.example else ()
        # Where no_interaction stands beside a verb they contradict each other, and the drawn one decides.
        idle = draw.category.verb == NO_INTERACTION
        categories = [each.category for each in together if (each.category.verb == NO_INTERACTION) == idle]
        boxes = pixels(draw.pair.person), pixels(draw.pair.object)
        return cls(*boxes, tuple(dict.fromkeys(categories or [draw.category])), others)

    @property
    def holes(self) -> tuple[Box, ...]:
        """Together, the mask."""
        return self.person, self.object, *self.layout

    @property
    def object_box(self) -> Box | None:
        """None where no real pair shows the object's place in this interaction."""
        return None if len(self.layout) == 1 else self.holes[-1]

    @property
    def name(self) -> str:
        return self.categories[0].object

    @property
    def verbs(self) -> list[str]:
        return [category.verb for category in self.categories]

    @property
    def prompt(self) -> str:
        return prompt_for(self.verbs, self.name)

    @property
    def kept(self) -> list[Pair]:
        return [
            pair for pair in self.others if max(map(self._covered, (pair.person, pair.object))) <= COVERED
        ]

    def request(self, settings: Settings, seed: int) -> InpaintRequest:
        place: dict[str, Any] = {"placement": settings.placement}
        if settings.placement == "box":
            place = {"object_box": self.object_box} if self.object_box else {"placement": "token"}
        return InpaintRequest(
            self.prompt, object=self.name, boxes=self.holes, seed=seed, **place, **settings.inpainting
        )

    def laid_out(self, draw: Draw, size: tuple[int, int]) -> Self:
        """In an image of `size`, with the layout that `draw` asks for."""
        target = self.within(size)
        place = union(target.person, target.object)
        if draw.example is None:
            return replace(target, layout=(place,))
        example = draw.example.pair
        if example is draw.pair and not draw.is_varied:
            return target
        boxes = transferred(
            (example.person, example.object), place, size, draw.seed if draw.is_varied else None
        )
        return replace(target, layout=tuple(common(pixels(box), (0, 0, *size)) for box in boxes))

    def within(self, size: tuple[int, int]) -> Self:
        """With every box cut off at the edges of an image of `size`, which labels often overshoot."""
        whole = 0, 0, *size
        others = (Pair(common(p.person, whole), common(p.object, whole), p.category) for p in self.others)
        sound = tuple(pair for pair in others if area(pair.person) and area(pair.object))
        return replace(
            self, person=common(self.person, whole), object=common(self.object, whole), others=sound
        )

    def repainted(self, found: Iterable[Detection]) -> list[Detection]:
        frame = union(*self.holes)
        inside = (each for each in found if overlap(each.box, frame) > INSIDE * area(each.box))
        return [each for each in inside if self._covered(each.box) > COVERED]  # not in an unmasked corner

    def judge(self, people: Sequence[Detection], things: Sequence[Detection]) -> tuple[Verdict, list[Pair]]:
        """The verdict and the new pairs, from the people and objects found in the whole image.

        An object outside the mask is told by its box. Blacking the rest out instead misleads the detector.
        """
        inside, objects, bystanders = (
            self.repainted(people),
            _distinct(self.repainted(things)),
            self._bystanders(),
        )
        new = [each for each in inside if all(iou(each.box, other) <= SAME for other in bystanders)]
        if not people:
            return "no person", []
        if not inside:
            return "person outside the mask", []
        if not (persons := _distinct(new)):
            return "only a bystander", []
        if not objects:
            return "no object", []
        # Everything gets its nearest partner: two riders share one horse, but of two they ride one each.
        couples = [(person, _nearest(person, objects)) for person in persons]
        couples += [(_nearest(thing, persons), thing) for thing in objects]
        return "accepted", [
            Pair(*couple, each) for couple in dict.fromkeys(couples) for each in self.categories
        ]

    def _bystanders(self) -> list[Box]:
        """HICO-DET boxes a person anew for each pair, so a box much like the subject's is the subject."""
        people = [pair.person for pair in self.others]
        people += [pair.object for pair in self.others if pair.category.object == "person"]
        return [box for box in people if iou(box, self.person) <= 0.5]

    def _covered(self, box: Box) -> float:
        """The share of `box` that is repainted, by inclusion and exclusion of the holes."""
        terms = (
            (-1) ** (number + 1) * overlap(box, reduce(common, holes))
            for number in range(1, len(self.holes) + 1)
            for holes in combinations(self.holes, number)
        )
        return sum(terms) / (area(box) or 1)


def _couple(pair: Pair, pairs: Sequence[Pair]) -> tuple[Pair, ...]:
    """The pairs that label the same person and object as `pair`."""
    return next(group for group in group_pairs(pairs) if pair in group)


def _distinct(detections: Iterable[Detection]) -> list[Box]:
    boxes: list[Box] = []
    for _, box in sorted(detections, reverse=True):
        if all(iou(box, better) <= SAME for better in boxes):
            boxes.append(box)
    return boxes


def _nearest(box: Box, others: Sequence[Box]) -> Box:
    def centre(box: Box) -> tuple[float, float]:
        return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2

    return min(others, key=lambda other: math.dist(centre(box), centre(other)))
