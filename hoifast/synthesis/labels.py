"""GeCHO's filter, and the labels of a repainted image."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from hoifast.boxes import Box, area, iou, overlap, union
from hoifast.data.categories import NO_INTERACTION, Category, prompt_for
from hoifast.data.hico import Pair, group_pairs
from hoifast.synthesis.records import Verdict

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
    """A source pair among the other pairs of its image."""

    person: Box
    object: Box
    categories: tuple[Category, ...]  # all that are true of this person and object
    others: tuple[Pair, ...]

    @classmethod
    def of(cls, pair: Pair, pairs: Sequence[Pair]) -> Self:
        group = next(group for group in group_pairs(pairs) if pair in group)
        # Where no_interaction stands beside a verb they contradict each other, and the drawn one decides.
        idle = pair.category.verb == NO_INTERACTION
        categories = (each.category for each in group if (each.category.verb == NO_INTERACTION) == idle)
        others = tuple(each for each in pairs if each not in group)
        return cls(pixels(pair.person), pixels(pair.object), tuple(dict.fromkeys(categories)), others)

    @property
    def name(self) -> str:
        return self.categories[0].object

    @property
    def prompt(self) -> str:
        return prompt_for([category.verb for category in self.categories], self.name)

    @property
    def kept(self) -> list[Pair]:
        return [
            pair for pair in self.others if max(map(self._covered, (pair.person, pair.object))) <= COVERED
        ]

    def within(self, size: tuple[int, int]) -> Self:
        """With every box cut off at the edges of an image of `size`, which labels often overshoot."""
        whole = 0, 0, *size
        others = (Pair(common(p.person, whole), common(p.object, whole), p.category) for p in self.others)
        sound = tuple(pair for pair in others if area(pair.person) and area(pair.object))
        return replace(
            self, person=common(self.person, whole), object=common(self.object, whole), others=sound
        )

    def judge(self, people: Sequence[Detection], things: Sequence[Detection]) -> tuple[Verdict, list[Pair]]:
        """The verdict and the new pairs, from the people and objects found in the whole image.

        An object outside the mask is told by its box. Blacking the rest out instead misleads the detector.
        """
        frame = union(self.person, self.object)

        def repainted(found: Sequence[Detection]) -> list[Detection]:
            inside = (each for each in found if overlap(each.box, frame) > INSIDE * area(each.box))
            return [each for each in inside if self._covered(each.box) > COVERED]  # not in an unmasked corner

        inside, objects, bystanders = repainted(people), _distinct(repainted(things)), self._bystanders()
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
        twice = overlap(box, common(self.person, self.object))
        return (overlap(box, self.person) + overlap(box, self.object) - twice) / (area(box) or 1)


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
