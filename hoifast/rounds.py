"""What a job records on its way to a result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    from hoifast.perception.scene import Scene


@dataclass(frozen=True, eq=False)
class Round:
    """The draft or the input, or one guided image. One that the safety checker flagged holds nothing."""

    image: Image | None
    scene: Scene | None = None  # what was found in `image`; None if it was not looked at
    score: float | None = None
    masks: NDArray[np.bool_] | None = None  # [steps, 2, h, w]: the pose and interaction masks that guided it
    box: tuple[int, int, int, int] | None = None  # the part of `image` that the masks cover, if not all

    @property
    def flagged(self) -> bool:
        return self.image is None

    def to_json(self) -> dict[str, Any]:
        return {
            "score": self.score,
            "flagged": self.flagged,
            "joints": [] if self.scene is None else self.scene.joints.tolist(),
            "part_joints": [] if self.scene is None else self.scene.part_joints.tolist(),
            "contacts": [] if self.scene is None else self.scene.contacts.tolist(),
        }


@dataclass(frozen=True, eq=False)
class Trace:
    """An inpainting, as the crop that the model worked on."""

    before: Image
    hole: NDArray[np.bool_]  # [H, W]
    places: NDArray[np.bool_] | None  # the object's mask: [1, H, W] if fixed, else [steps − 1, h, w]
