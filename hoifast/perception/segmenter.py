"""A detector made from a semantic segmenter in an ONNX file."""

import math
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from hoifast.errors import InputError
from hoifast.perception.instances import Instance
from hoifast.perception.onnx_network import OnnxNetwork

SPECK = 1 / 2000  # pieces under this share of the image are noise
GAP = 1 / 8  # pieces of one class within this share of √(H·W) are one instance: about an occluder's width


class Segmenter:
    """A `Detector`. The network maps RGB in [0, 1], [N, 3, H, W], to logits [N, C, h, w].

    The file's metadata `labels` is a JSON list of the C classes' names, the background first.
    """

    def __init__(self, path: Path | str, device: torch.device | str = "cpu") -> None:
        self.network = OnnxNetwork(Path(path), device)
        try:
            self.labels = TypeAdapter(list[str]).validate_json(self.network.metadata.get("labels", ""))
        except ValidationError as error:
            raise InputError(
                f"{path} is not a segmenter: its metadata needs `labels`, a JSON list of class names."
            ) from error
        shapes = self.network.output_shapes()
        if [(len(shape), shape[:2]) for shape in shapes] != [(4, (1, len(self.labels)))]:
            raise InputError(
                f"{path} has {len(self.labels)} labels, the background included, "
                f"so its one output should be [N, {len(self.labels)}, h, w], not {shapes}."
            )

    def __call__(self, images: Tensor) -> list[list[Instance]]:
        (logits,) = self.network(
            F.interpolate(images / 255, self.network.size, mode="bilinear", antialias=True)
        )
        return [list(self._instances(each, images.shape[-2:])) for each in logits.float().log_softmax(1)]

    def _instances(self, log_probabilities: Tensor, size: torch.Size) -> Iterator[Instance]:
        present = log_probabilities.max(0).indices.unique()  # only these are worth enlarging
        best, winner = F.interpolate(log_probabilities[None, present], size, mode="bilinear")[0].max(0)
        for position, index in enumerate(present.tolist()):
            if index == 0:
                continue
            for mask in clusters(winner.numpy() == position):
                x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
                score = float(np.exp(best.numpy()[mask]).mean())
                yield Instance(self.labels[index], score, (x, y, x + width, y + height), mask)


def clusters(mask: NDArray[np.bool_]) -> list[NDArray[np.bool_]]:
    """Splits one class's pixels into instances: specks go, and pieces near each other stay together."""
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    mask = mask & (stats[:, cv2.CC_STAT_AREA] >= SPECK * mask.size)[np.asarray(pieces, np.int32)]
    if not mask.any():
        return []
    distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    count, groups = cv2.connectedComponents((distance <= GAP * math.sqrt(mask.size) / 2).view(np.uint8))
    return [mask & (groups == group) for group in range(1, count)]
