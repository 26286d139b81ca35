"""GeCHO's filter, and the labels of a repainted image."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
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

MIN_INSIDE = 0.75  # a new person or object has more than this share of its box in the mask's box
MAX_IOU = 0.7  # with a higher IoU, a detection duplicates a bystander or a better detection
MIN_REPAINTED = 0.4  # a box shows something new if more than this share of it is repainted


class Detection(NamedTuple):
    score: float
    box: Box


def intersection(first: Box, second: Box) -> Box:
    """If they do not overlap, its area is 0."""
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
        replaced = _same_couple(draw.pair, draw.image.pairs)
        others = tuple(each for each in draw.image.pairs if each not in replaced)
        together = _same_couple(draw.example.pair, draw.example.image.pairs) if draw.example else ()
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
        """The other pairs whose labels still hold."""
        return [pair for pair in self.others if not (self._is_new(pair.person) or self._is_new(pair.object))]

    def request(self, settings: Settings, seed: int) -> InpaintRequest:
        place: dict[str, Any] = {"placement": settings.placement}
        if settings.placement == "box":
            place = {"object_box": self.object_box} if self.object_box else {"placement": "token"}
        return InpaintRequest(
            self.prompt, object=self.name, boxes=self.holes, seed=seed, **place, **settings.inpainting
        )

    def laid_out(self, draw: Draw, size: tuple[int, int]) -> Self:
        """With the layout that `draw` asks for, and every box cut off at the edges of an image of `size`."""
        clipped = partial(intersection, (0, 0, *size))
        person, thing = clipped(self.person), clipped(self.object)
        others = (Pair(clipped(pair.person), clipped(pair.object), pair.category) for pair in self.others)
        visible = tuple(pair for pair in others if area(pair.person) and area(pair.object))
        layout: tuple[Box, ...] = ()
        if draw.example is None:
            layout = (union(person, thing),)
        elif (example := draw.example.pair) is not draw.pair or draw.is_varied:
            seed = draw.seed if draw.is_varied else None
            boxes = transferred((example.person, example.object), union(person, thing), size, seed)
            layout = tuple(clipped(pixels(box)) for box in boxes)
        return replace(self, person=person, object=thing, others=visible, layout=layout)

    def repainted(self, found: Iterable[Detection]) -> list[Detection]:
        frame = union(*self.holes)
        inside = (each for each in found if overlap(each.box, frame) > MIN_INSIDE * area(each.box))
        return [each for each in inside if self._is_new(each.box)]  # not in an unmasked corner

    def judge(self, people: Sequence[Detection], things: Sequence[Detection]) -> tuple[Verdict, list[Pair]]:
        """The verdict and the new pairs, from the people and objects found in the whole image.

        Detections outside the mask are dropped by their boxes. Blacking that part out misleads the detector.
        """
        inside, objects = self.repainted(people), _distinct(self.repainted(things))
        new = [each for each in inside if not self._is_bystander(each.box)]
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
        pairs = [Pair(*couple, each) for couple in dict.fromkeys(couples) for each in self.categories]
        return "accepted", pairs

    def _is_bystander(self, found: Box) -> bool:
        """HICO-DET boxes a person anew for each pair, so a box much like the subject's is the subject."""
        people = [pair.person for pair in self.others]
        people += [pair.object for pair in self.others if pair.category.object == "person"]
        return any(iou(found, box) > MAX_IOU for box in people if iou(box, self.person) <= 0.5)

    def _is_new(self, box: Box) -> bool:
        """Whether enough of `box` is repainted. Its area in the holes is by inclusion and exclusion."""
        terms = (
            (-1) ** (number + 1) * overlap(box, reduce(intersection, holes))
            for number in range(1, len(self.holes) + 1)
            for holes in combinations(self.holes, number)
        )
        return sum(terms) / (area(box) or 1) > MIN_REPAINTED


def _same_couple(pair: Pair, pairs: Sequence[Pair]) -> tuple[Pair, ...]:
    """The pairs that label the same person and object as `pair`."""
    return next(group for group in group_pairs(pairs) if pair in group)


def _distinct(detections: Iterable[Detection]) -> list[Box]:
    boxes: list[Box] = []
    for _, box in sorted(detections, reverse=True):
        if all(iou(box, better) <= MAX_IOU for better in boxes):
            boxes.append(box)
    return boxes


def _nearest(box: Box, others: Sequence[Box]) -> Box:
    def centre(box: Box) -> tuple[float, float]:
        return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2

    return min(others, key=lambda other: math.dist(centre(box), centre(other)))
