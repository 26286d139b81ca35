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

    from hoifast.perception.scene import Scene
    from hoifast.repairing.records import Attempt


@dataclass(frozen=True, eq=False)
class Round:
    """The draft or the input, or one round's image. One that the safety checker flagged holds nothing."""

    picture: Composite | Image | None  # `image`, before it is put together
    scene: Scene | None = None  # what was found in `image`; None if it was not analysed
    score: float | None = None
    masks: NDArray[np.bool_] | None = None  # [steps, 2, h, w]: the pose and interaction masks that guided it
    box: tuple[int, int, int, int] | None = None  # the part of `image` that the masks cover, if not all
    attempts: tuple[Attempt, ...] = ()  # of resampling, whose rounds are recorded as one
    start: Round | None = None  # what resampling started from

    @cached_property
    def image(self) -> Image | None:
        return None if self.picture is None else Composite.of(self.picture).render()

    @property
    def flagged(self) -> bool:
        return self.picture is None

    def gain_over(self, other: Round) -> float:
        return -math.inf if self.score is None or other.score is None else self.score - other.score

    def to_json(self) -> dict[str, Any]:
        before = (self.start and self.start.score) or 0.0
        return {
            "score": self.score,
            "flagged": self.flagged,
            "joints": [] if self.scene is None else self.scene.joints.tolist(),
            "part_joints": [] if self.scene is None else self.scene.part_joints.tolist(),
            "contacts": [] if self.scene is None else self.scene.contacts.tolist(),
            "attempts": [attempt.to_json(before) for attempt in self.attempts],
        }


@dataclass(frozen=True, eq=False)
class Trace:
    """An inpainting, as the crop that the model worked on."""

    before: Image
    hole: NDArray[np.bool_]  # [H, W]
    places: NDArray[np.bool_] | None  # the object's mask: [1, H, W] if fixed, else [steps − 1, h, w]
