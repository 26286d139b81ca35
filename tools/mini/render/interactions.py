"""The interactions that `mini` knows: their objects, their categories in HICO-DET, and their captions."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import Generator

from hoifast.data import categories as hico
from tools.mini.render import staging


@dataclass(frozen=True)
class Category:
    name: str

    @property
    def coco_id(self) -> int:
        return hico.COCO_IDS[self.name]


CATEGORIES = tuple(map(Category, ("person", "bicycle", "horse", "umbrella", "suitcase", "sports ball")))
PERSON, BICYCLE, HORSE, UMBRELLA, SUITCASE, SPORTS_BALL = CATEGORIES


@dataclass(frozen=True, eq=False)
class Interaction:
    object: Category
    verbs: tuple[str, ...]  # each that is true of the pair, the captioned one first
    stage: Callable[[Generator], staging.Staging]

    @property
    def categories(self) -> list[hico.Category]:
        return [each for verb in self.verbs if (each := hico.find(verb, self.object.name))]

    @property
    def captions(self) -> tuple[str, str]:
        prompt = hico.prompt_for(self.verbs[:1], self.object.name)
        return prompt.removeprefix("a photo of "), prompt


INTERACTIONS = (
    Interaction(BICYCLE, ("ride", "sit_on", "straddle"), staging.ride_bicycle),
    Interaction(HORSE, ("ride", "straddle"), staging.ride_horse),
    Interaction(SPORTS_BALL, ("kick",), staging.kick_ball),
    Interaction(SPORTS_BALL, ("hold",), staging.hold_ball),
    Interaction(UMBRELLA, ("hold",), staging.hold_umbrella),
    Interaction(SUITCASE, ("carry", "hold"), staging.carry_suitcase),
)
