"""What a job records on its way to a result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hoifast.imaging.composite import Composite

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    from hoifast.perception.findings import Finding
    from hoifast.perception.scene import Scene


@dataclass(frozen=True, eq=False)
class Candidate:
    """One repaint of a region."""

    seed: int
    strength: float
    image: Image | None  # the crop with it in place; None if the safety checker flagged it
    score: float | None
    verdict: str  # "chosen", or why it lost


@dataclass(frozen=True, eq=False)
class Attempt:
    """The resampling of one region."""

    findings: tuple[Finding, ...]  # what was weak there; empty if the user gave the region
    box: tuple[int, int, int, int]  # the crop, in the picture's pixels
    before: Image  # the crop, at the size that the model saw
    mask: NDArray[np.bool_]  # the region within it
    candidates: tuple[Candidate, ...]

    def to_json(self) -> dict[str, Any]:
        candidates = [
            {"seed": each.seed, "strength": each.strength, "score": each.score, "verdict": each.verdict}
            for each in self.candidates
        ]
        return {"parts": [each.part for each in self.findings], "crop": self.box, "candidates": candidates}


@dataclass(frozen=True, eq=False)
class Round:
    """The draft or the input, or one round's image. One that the safety checker flagged holds nothing."""

    picture: Composite | Image | None  # `image`, before it is put together
    scene: Scene | None = None  # what was found in `image`; None if it was not analysed
    score: float | None = None
    masks: NDArray[np.bool_] | None = None  # [steps, 2, h, w]: the pose and interaction masks that guided it
    box: tuple[int, int, int, int] | None = None  # the part of `image` that the masks cover, if not all
    attempts: tuple[Attempt, ...] = ()  # of a round of resampling
    requested: bool = False  # it repaints what the user said was broken, so it stands whatever its score

    @cached_property
    def image(self) -> Image | None:
        return None if self.picture is None else Composite.of(self.picture).render()

    @property
    def flagged(self) -> bool:
        return self.picture is None

    def gain_over(self, other: Round) -> float:
        return -math.inf if self.score is None or other.score is None else self.score - other.score

    def promise_over(self, other: Round) -> float:
        """The greatest gain in this round, even if that candidate did harm and lost."""
        scores = [each.score for attempt in self.attempts for each in attempt.candidates]
        return max(
            [self.gain_over(other), *(each - (other.score or 0) for each in scores if each is not None)]
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "score": self.score,
            "flagged": self.flagged,
            "joints": [] if self.scene is None else self.scene.joints.tolist(),
            "part_joints": [] if self.scene is None else self.scene.part_joints.tolist(),
            "contacts": [] if self.scene is None else self.scene.contacts.tolist(),
            "attempts": [attempt.to_json() for attempt in self.attempts],
        }


@dataclass(frozen=True)
class Repaired:
    """A weak joint or hand that is better in the result."""

    person: int  # an index into the first scene's `people`
    part: str  # such as "left knee"
    before: float  # its confidence
    after: float

    def __str__(self) -> str:
        whose = f"person {self.person + 1}'s" if self.person else "the"
        return f"{whose} {self.part}, {self.before:.2f} → {self.after:.2f}"


@dataclass(frozen=True, eq=False)
class Trace:
    """An inpainting, as the crop that the model worked on."""

    before: Image
    hole: NDArray[np.bool_]  # [H, W]
    places: NDArray[np.bool_] | None  # the object's mask: [1, H, W] if fixed, else [steps − 1, h, w]
