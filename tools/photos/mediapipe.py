"""MediaPipe's hand landmark network as a hand model, for studies where RTMPose cannot be had.

PyPI's mediapipe 0.10.14 holds it, as hand_landmark_full.tflite. It has no confidence for each joint, only the
probability that a hand is there, so every joint gets that.
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from hoifast_engines.backends.openvino.library import CORE, compile_for_cpu

SIDE = 224
WRIST, MIDDLE_KNUCKLE = 0, 9


class MediaPipeHand:
    def __init__(self, path: Path) -> None:
        self.network = compile_for_cpu(CORE.read_model(path), "f32")

    def __call__(self, images: Sequence[np.ndarray], boxes: np.ndarray) -> np.ndarray:
        """Joints [N, 21, 3]."""
        return np.array([self._hand(*each) for each in zip(images, boxes, strict=True)]).reshape(-1, 21, 3)

    def _hand(self, image: np.ndarray, box: np.ndarray) -> np.ndarray:
        """The network wants an upright hand that fills half of its input, so four turns look for one."""
        corners = np.reshape(box, (2, 2))
        tries = (
            self._run(image, corners.mean(0), np.ptp(corners, axis=0).max(), turn)
            for turn in (0, 90, 180, 270)
        )
        points = max(tries, key=lambda joints: joints[0, 2])[:, :2]
        across, down = points[MIDDLE_KNUCKLE] - points[WRIST]
        centre, side = (points.min(0) + points.max(0)) / 2, 2 * np.ptp(points, axis=0).max()
        return self._run(image, centre, side, np.degrees(np.arctan2(across, -down)))

    def _run(self, image: np.ndarray, centre: np.ndarray, side: float, turn: float) -> np.ndarray:
        warp = cv2.getRotationMatrix2D(centre.tolist(), float(turn), SIDE / max(float(side), 1))
        warp[:, 2] += SIDE / 2 - centre
        outputs = self.network(cv2.warpAffine(image, warp, (SIDE, SIDE))[None] / np.float32(255))
        points = (
            np.c_[outputs["Identity"].reshape(21, 3)[:, :2], np.ones(21)] @ cv2.invertAffineTransform(warp).T
        )
        return np.c_[points, np.full(21, outputs["Identity_1"].item())]
