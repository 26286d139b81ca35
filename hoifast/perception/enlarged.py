"""What was found in a reduced copy of a photo, in the photo's own pixels."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from hoifast.perception.instances import Instance
from hoifast.perception.scene import Scene


@dataclass(frozen=True, eq=False)
class EnlargedInstance(Instance):
    """It keeps a bit for each pixel of the reduced copy, and makes its `mask` whenever that is read."""

    full_shape: tuple[int, int] = (0, 0)

    @property  # type: ignore[misc]
    def mask(self) -> NDArray[np.bool_]:
        bits, (_, width) = vars(self)["mask"]
        small = np.unpackbits(bits, axis=1, count=width)
        return cv2.resize(small, self.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(bool)

    @mask.setter
    def mask(self, mask: NDArray[np.bool_]) -> None:
        vars(self)["mask"] = np.packbits(mask, axis=1), mask.shape

    @property
    def shape(self) -> tuple[int, int]:
        return self.full_shape

    @property
    def area(self) -> float:
        bits, small = vars(self)["mask"]
        return int(np.bitwise_count(bits).sum()) * math.prod(self.shape) / math.prod(small)

    def covers(self, row: int, column: int) -> bool:
        bits, small = vars(self)["mask"]
        row, column = (np.add((row, column), 0.5) * small / self.shape).astype(int)
        return bool(np.unpackbits(bits[row])[column])


def enlarge(scene: Scene, reduced: tuple[int, int], size: tuple[int, int]) -> Scene:
    """`scene`, found in a picture of the size `reduced` (W, H), as it is in one of `size`."""
    if reduced == size:
        return scene
    scale = np.divide(size, reduced)

    def moved(points: Any) -> Any:
        """[..., 2 or 3], with x and y first. They count from a pixel's centre."""
        if points is None:
            return None
        points = np.array(points, np.result_type(np.asarray(points), np.float32))
        points[..., :2] = (points[..., :2] + 0.5) * scale - 0.5
        return points

    def enlarged(each: Instance) -> Instance:
        x1, y1, x2, y2 = np.multiply(each.box, np.tile(scale, 2)).tolist()
        box, joints, hands = (x1, y1, x2, y2), moved(each.joints), moved(each.hands)
        return EnlargedInstance(each.label, each.score, box, each.mask, joints, hands, size[::-1])

    instances = {each: enlarged(each) for each in scene.instances}
    contacts = moved(scene.contacts)
    contacts[:, 2] = np.linalg.norm(contacts[0::2, :2] - contacts[1::2, :2], axis=1).repeat(2)
    return replace(
        scene,
        instances=tuple(instances.values()),
        people=tuple(instances[each] for each in scene.people),
        objects=tuple(instances[each] for each in scene.objects),
        joints=moved(scene.joints),
        part_joints=moved(scene.part_joints),
        contours=list(map(moved, scene.contours)),
        contacts=contacts,
        pose_points=moved(scene.pose_points),
        interaction_points=moved(scene.interaction_points),
    )
