"""Looks at images: the detector, then the pose model, then the scene."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hoifast.errors import InputError
from hoifast.perception.instances import Detector, Instance
from hoifast.perception.maskrcnn import MaskRCNN
from hoifast.perception.naming import is_person
from hoifast.perception.pose import BODY_JOINTS, PoseModel
from hoifast.perception.scene import Scene, describe
from hoifast.perception.segmenter import Segmenter
from hoifast.presets import Guidance


class Perceiver:
    """Holds the detector and the pose model, and loads them when first needed. Threads may share one.

    `detector` is a `Detector`, an ONNX segmenter's file, a file of Mask R-CNN weights, or None for COCO's
    Mask R-CNN. `pose_model` is a `PoseModel`, a SimCC ONNX file, or None for RTMPose-m.
    """

    def __init__(
        self,
        device: torch.device | str,
        detector: Detector | str | Path | None = None,
        pose_model: PoseModel | str | Path | None = None,
    ) -> None:
        self.device = torch.device(device)
        self._detector = _file(detector, "--detector") if isinstance(detector, str | Path) else detector
        self._pose = _file(pose_model, "--pose-model") if isinstance(pose_model, str | Path) else pose_model
        self._callers_detector = callable(detector)
        self._loading = threading.Lock()

    def load(self) -> None:
        """Loads the models now. A caller's detector may bring joints, so then the pose model waits."""
        if not self._callers_detector:
            self._loaded_detector()
            self._loaded_pose()

    def look(self, images: Tensor, prompts: Sequence[str], guidances: Sequence[Guidance]) -> list[Scene]:
        """One scene for each of `images`, uint8 RGB [N, 3, H, W], read with its own prompt and constants."""
        size = (images.shape[-2], images.shape[-1])
        detector = self._loaded_detector()
        if isinstance(detector, MaskRCNN) and not self._callers_detector:
            found = detector(images, min_score=min(guidance.box_score for guidance in guidances))
        else:
            found = detector(images)
        _check(found, len(images), size)
        kept = [
            [instance for instance in instances if instance.score >= guidance.box_score]
            for instances, guidance in zip(found, guidances, strict=True)
        ]
        self._fill_joints(images, kept)
        return [
            describe(instances, size, prompt, guidance)
            for instances, prompt, guidance in zip(kept, prompts, guidances, strict=True)
        ]

    def _fill_joints(self, images: Tensor, found: list[list[Instance]]) -> None:
        """Replaces each person who has no joints with one who has, in one run of the pose model."""
        places = [
            (row, column)
            for row, instances in enumerate(found)
            for column, instance in enumerate(instances)
            if is_person(instance.label) and instance.joints is None
        ]
        if not places:
            return
        pixels = images.permute(0, 2, 3, 1).contiguous().numpy(force=True)
        boxes = [found[row][column].box for row, column in places]
        poses = self._loaded_pose()([pixels[row] for row, _ in places], boxes)
        for (row, column), joints in zip(places, poses, strict=True):
            found[row][column] = replace(found[row][column], joints=joints)

    def _loaded_detector(self) -> Detector:
        with self._loading:
            if isinstance(self._detector, Path) and self._detector.suffix.lower() == ".onnx":
                self._detector = Segmenter(self._detector, self.device)
            elif self._detector is None or isinstance(self._detector, Path):
                self._detector = MaskRCNN(self.device, self._detector)
            return self._detector

    def _loaded_pose(self) -> PoseModel:
        with self._loading:
            if self._pose is None or isinstance(self._pose, Path):
                self._pose = PoseModel.load(self._pose, self.device)
            return self._pose


def _file(name: str | Path, option: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Correct {option}, or leave it out for the default model.")
    return path


def _check(found: object, count: int, size: tuple[int, int]) -> None:
    """Refuses a detector's answer that breaks the `Detector` protocol."""
    if not (
        isinstance(found, Sequence) and len(found) == count and all(isinstance(f, Sequence) for f in found)
    ):
        raise InputError(f"The detector should return a list of instances for each of its {count} images.")
    for instance in (instance for instances in found for instance in instances):
        if not isinstance(instance, Instance) or not isinstance(instance.label, str):
            raise InputError("The detector should return `Instance` objects, each labelled with a string.")
        fault = _fault(instance, size)
        if fault:
            raise InputError(f"The detector's {instance.label!r} should have {fault}.")


def _fault(instance: Instance, size: tuple[int, int]) -> str | None:
    mask, joints = instance.mask, instance.joints
    if not isinstance(mask, np.ndarray):
        return f"a NumPy array as its mask, not a {type(mask).__name__}"
    if mask.dtype != bool or mask.shape != size:
        return f"a bool mask of the image's shape {size}, not {mask.dtype} {mask.shape}"
    if np.shape(instance.box) != (4,) or not np.isfinite([instance.score, *instance.box]).all():
        return f"a finite score and box (x1, y1, x2, y2), not {instance.score} and {instance.box}"
    if joints is not None and np.shape(joints) != (BODY_JOINTS, 3):
        return f"joints of shape ({BODY_JOINTS}, 3), not {np.shape(joints)}"
    if joints is not None and not np.isfinite(np.asarray(joints)).all():
        return "finite joints; give one that is out of view a confidence of 0"
    return None
