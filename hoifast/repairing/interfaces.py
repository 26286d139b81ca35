"""The two parts of a repair that a caller can replace: the painter and the critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from hoifast.errors import HoifastError
from hoifast.imaging.composite import PixelBox
from hoifast.repairing.records import Region


class Painter(Protocol):
    """Any function that repaints a crop."""

    def __call__(
        self, picture: Image.Image, mask: Image.Image, box: PixelBox, seeds: list[int], strengths: list[float]
    ) -> Sequence[Image.Image | None]:
        """The crop `picture`, from `box` of the photo, repainted where `mask` is white, for each seed.

        None stands for a picture that is withheld.
        """


@dataclass(frozen=True)
class Verdict:
    """A critic's answer on one candidate, where a number is not enough."""

    gain: float  # over the picture as it is
    objection: str | None = None  # rules the candidate out


class CannotJudge(HoifastError):
    """A critic raises this, with the reason, for a picture that it can tell nothing about."""


class Critic(Protocol):
    """It is shown whole RGB pictures, reduced if they have over 2 megapixels."""

    def regions(self, picture: Image.Image) -> Sequence[Region]:
        """What is worth a try, the most important first."""

    def judge(
        self, region: Region, before: Image.Image, candidates: Sequence[Image.Image]
    ) -> Sequence[float | Verdict]:
        """Each candidate's gain. The greatest wins if it is over 0, or if the region is marked."""
