"""The interactions that `mini` knows: their names, their ids in HICO-DET and COCO, and their captions."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import Generator

from . import staging


@dataclass(frozen=True)
class Category:
    name: str
    coco_id: int  # 1…90
    hico_index: int  # 0…79, alphabetical


PERSON = Category("person", 1, 49)
BICYCLE = Category("bicycle", 2, 9)
HORSE = Category("horse", 19, 37)
UMBRELLA = Category("umbrella", 28, 76)
SUITCASE = Category("suitcase", 33, 64)
SPORTS_BALL = Category("sports ball", 37, 62)
CATEGORIES = (PERSON, BICYCLE, HORSE, UMBRELLA, SUITCASE, SPORTS_BALL)

# Among HICO-DET's 117 verbs, from 0.
VERB_INDEX = {"carry": 8, "hold": 36, "kick": 44, "ride": 76, "sit_on": 87, "straddle": 98}


@dataclass(frozen=True, eq=False)
class Interaction:
    gerund: str
    object: Category
    # Each verb that is true of the pair, the captioned one first, with its HICO-DET category (1…600).
    verbs: dict[str, int]
    stage: Callable[[Generator], staging.Staging]

    @property
    def captions(self) -> tuple[str, str]:
        article = "an" if self.object.name[0] in "aeiou" else "a"
        caption = f"a person {self.gerund} {article} {self.object.name}"
        return caption, f"a photo of {caption}"


INTERACTIONS = (
    Interaction("riding", BICYCLE, {"ride": 19, "sit_on": 20, "straddle": 21}, staging.ride_bicycle),
    Interaction("riding", HORSE, {"ride": 140, "straddle": 142}, staging.ride_horse),
    Interaction("kicking", SPORTS_BALL, {"kick": 496}, staging.kick_ball),
    Interaction("holding", SPORTS_BALL, {"hold": 494}, staging.hold_ball),
    Interaction("holding", UMBRELLA, {"hold": 578}, staging.hold_umbrella),
    Interaction("carrying", SUITCASE, {"carry": 507, "hold": 509}, staging.carry_suitcase),
)
