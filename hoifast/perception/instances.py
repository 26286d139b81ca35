"""What a detector returns, and the interface through which callers supply their own."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Instance:
    """One person or object, in the image's pixels."""

    label: str  # as a prompt would name it: "person", "sports ball"
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2
    mask: NDArray[np.bool_]  # [H, W]
    joints: NDArray[np.floating] | None = None  # [17, 3]: x, y, confidence; None leaves it to the pose model
    hands: NDArray[np.floating] | None = None  # a person's [0 to 2, 21, 3]; None likewise

    # These answer without `mask`, which for a large photo is made each time that it is read.

    @property
    def shape(self) -> tuple[int, int]:
        """The image's (H, W)."""
        return self.mask.shape[0], self.mask.shape[1]

    @property
    def area(self) -> float:
        return int(np.count_nonzero(self.mask))

    def covers(self, row: int, column: int) -> bool:
        return bool(self.mask[row, column])


class Detector(Protocol):
    """Any callable that finds people and objects. Give one to `Pipeline.load` to replace Mask R-CNN."""

    def __call__(self, images: Tensor) -> list[list[Instance]]:
        """Finds the instances in each of `images`: uint8 RGB [N, 3, H, W], on the pipeline's device."""
