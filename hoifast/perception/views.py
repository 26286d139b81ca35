"""One subject's joints in several views. A pose model's noise differs between them, and damage does not."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import Box
from hoifast.errors import InputError
from hoifast.perception.parts import BODY_JOINTS

PoseFunction = Callable[[list[NDArray[np.uint8]], NDArray[np.float64]], Any]  # images, boxes -> [N, K, 3]
View = tuple[bool, float]  # whether it is mirrored, and by how many degrees it is turned

VIEWS: tuple[View, ...] = (False, 0), (True, 0), (False, 8), (True, -8)
CONFIRMING_VIEWS: tuple[View, ...] = (False, -8), (True, 8), (False, 16), (True, -16)
MIRRORED_BODY = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
WINDOW = 1.8  # the side of what a pose model may look at, in the box's longer sides
MAX_WINDOW_PIXELS = 768  # along a side


def joints_in_views(
    model: PoseFunction, pictures: Sequence[Image.Image], box: Box, views: Sequence[View]
) -> NDArray[np.float64]:
    """[pictures, views, K, 3]: x and y in the picture's pixels, and the confidence. One run of `model`."""
    corners = np.reshape(box, (2, 2))
    side = max(2, round(WINDOW * float(np.ptp(corners, axis=0).max())))
    left, top = origin = (corners.mean(0) - side / 2).round().astype(int).tolist()
    size = min(side, MAX_WINDOW_PIXELS)
    windows = [each.crop((left, top, left + side, top + side)).resize((size, size)) for each in pictures]
    warps = np.array([cv2.getRotationMatrix2D((size / 2, size / 2), turn, 1) for _, turn in views])
    mirrored = np.array([each for each, _ in views])
    warps[mirrored, 0] = [0, 0, size - 1] - warps[mirrored, 0]
    images: list[Any] = [
        cv2.warpAffine(np.asarray(each), warp, (size, size)) for each in windows for warp in warps
    ]
    joints = np.array(
        model(images, np.tile((corners - origin).ravel() * size / side, (len(images), 1))), float
    )
    if joints.ndim != 3 or joints.shape[::2] != (len(images), 3) or not np.isfinite(joints).all():
        raise InputError(
            f"The pose model should give finite joints [{len(images)}, K, 3], not {joints.shape}."
        )

    joints = joints.reshape(len(pictures), len(views), -1, 3)
    for view, warp in enumerate(map(cv2.invertAffineTransform, warps)):
        joints[:, view, :, :2] = (joints[:, view, :, :2] @ warp[:, :2].T + warp[:, 2]) * side / size + origin
    if joints.shape[2] == BODY_JOINTS:
        joints[:, mirrored] = joints[:, mirrored][:, :, MIRRORED_BODY]
    return joints
