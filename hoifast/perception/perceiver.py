"""Analyses images: the detector, then the pose model, then the scene."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hoifast.errors import InputError, Option
from hoifast.perception.instances import Detector, Instance
from hoifast.perception.maskrcnn import Convert, MaskRCNN, fetch_weights
from hoifast.perception.naming import is_person
from hoifast.perception.onnx_network import OnnxNetwork
from hoifast.perception.parts import BODY_JOINTS, PARTS, hand_boxes, is_animal
from hoifast.perception.pose import Adopt, PoseModel, fetch_model
from hoifast.perception.scene import Scene, describe
from hoifast.perception.segmenter import Segmenter
from hoifast.perception.views import PoseFunction
from hoifast.presets import Guidance, PartName

Pictures = Tensor | Sequence[Tensor]  # each uint8 RGB [3, H, W], all of one size
Exclusive = Callable[[], AbstractContextManager[object]]


class Perceiver:
    """Holds the detector and the pose models, and loads them when first needed. Threads may share one.

    `detector` is a `Detector`, an ONNX segmenter's file, a file of Mask R-CNN weights, or None for COCO's
    Mask R-CNN. Each pose model is a function, a SimCC ONNX file, or None for RTMPose-m.
    `fast` goes to the `MaskRCNN` that is loaded here.
    """

    def __init__(
        self,
        device: torch.device | str,
        detector: Detector | str | Path | None = None,
        pose_model: PoseFunction | str | Path | None = None,
        hand_model: PoseFunction | str | Path | None = None,
        animal_model: PoseFunction | str | Path | None = None,
        *,
        fast: bool = False,
    ) -> None:
        self.device, self.fast = torch.device(device), fast
        self._detector = _file(detector, "detector") if isinstance(detector, str | Path) else detector
        self._poses = {
            name: _file(model, part.option) if isinstance(model, str | Path) else model
            for (name, part), model in zip(PARTS.items(), (pose_model, hand_model, animal_model), strict=True)
        }
        self._callers_detector = callable(detector)
        self._loading = threading.Lock()
        self.adopt: Adopt | None = None  # an engine's offer to run the pose models
        self.convert: Convert | None = None  # and on the CPU, Mask R-CNN's parts

    def load(self, parts: Iterable[PartName] = (), exclusive: Exclusive = nullcontext) -> None:
        """Loads the models inside `exclusive`. Downloads stay outside it, so that no one waits for them.

        A caller's detector may bring joints, so then the pose model waits.
        """
        if self._callers_detector:
            return
        wanted: list[PartName] = ["body", *parts]
        if self._detector is None:
            fetch_weights()
        with exclusive():
            self._loaded_detector()
        for part in wanted:
            if self._poses[part] is None:
                fetch_model(PARTS[part])
            with exclusive():
                self.pose_model(part)

    def detect_scenes(
        self, images: Tensor, prompts: Sequence[str], guidances: Sequence[Guidance]
    ) -> list[Scene]:
        """One scene for each of `images`, uint8 RGB [N, 3, H, W], read with its own prompt and constants."""
        return self.read_scenes(images, self.find_instances(images, guidances), prompts, guidances)

    def find_instances(self, images: Tensor, guidances: Sequence[Guidance]) -> list[list[Instance]]:
        """The first half of `detect_scenes`: the detector."""
        detector = self._loaded_detector()
        if isinstance(detector, MaskRCNN) and not self._callers_detector:
            found = detector(images, min_score=min(guidance.box_score for guidance in guidances))
        else:
            found = detector(images)
        _check(found, len(images), (images.shape[-2], images.shape[-1]))
        return [
            [instance for instance in instances if instance.score >= guidance.box_score]
            for instances, guidance in zip(found, guidances, strict=True)
        ]

    def read_scenes(
        self,
        images: Pictures,
        found: list[list[Instance]],
        prompts: Sequence[str],
        guidances: Sequence[Guidance],
    ) -> list[Scene]:
        """The second half: the pose models, and what follows from the joints."""
        size = (images[0].shape[-2], images[0].shape[-1])
        for part in PARTS:  # bodies first: they show where the hands are
            self._fill_joints(part, images, found, guidances)
        calibration = getattr(self._poses["body"], "calibration", None)
        return [
            describe(instances, size, prompt, guidance, calibration)
            for instances, prompt, guidance in zip(found, prompts, guidances, strict=True)
        ]

    def poses_leave_the_gpu_idle(self, guidances: Sequence[Guidance]) -> bool:
        """Whether `read_scenes` would only run loaded models on the host. Then any thread may call it."""
        parts: set[PartName] = {"body", *(part for guidance in guidances for part in guidance.parts)}
        networks = (getattr(self._poses[part], "network", None) for part in parts)
        return self.device.type == "cuda" and all(
            isinstance(network, OnnxNetwork) and network.on_host for network in networks
        )

    def has_pose_model(self, part: PartName) -> bool:
        """After a detection, this is false only if a caller's detector has brought the joints itself."""
        return callable(self._poses[part])

    def pose_model(self, part: PartName) -> PoseFunction:
        with self._loading:
            model = self._poses[part]
            if model is None or isinstance(model, Path):
                model = self._poses[part] = PoseModel.load(model, self.device, PARTS[part], self.adopt)
            return model

    def _fill_joints(
        self, part: PartName, images: Pictures, found: list[list[Instance]], guidances: Sequence[Guidance]
    ) -> None:
        """Replaces each instance that lacks the joints of `part` with one that has them, in one run."""
        field, has_part = (
            "hands" if part == "hands" else "joints",
            is_animal if part == "animal" else is_person,
        )
        boxes = {
            (row, column): hand_boxes(np.asarray(instance.joints))
            if part == "hands"
            else np.array([instance.box])
            for row, instances in enumerate(found)
            for column, instance in enumerate(instances)
            if part in ("body", *guidances[row].parts)
            and has_part(instance.label)
            and getattr(instance, field) is None
        }
        rows = [row for (row, _), own in boxes.items() for _ in own]
        if not rows:
            return
        pixels = {row: images[row].permute(1, 2, 0).contiguous().numpy(force=True) for row in set(rows)}
        poses = self.pose_model(part)([pixels[row] for row in rows], np.concatenate(list(boxes.values())))
        if (shape := tuple(np.shape(poses))) != (wanted := (len(rows), PARTS[part].joints, 3)):
            raise InputError(Option(PARTS[part].option), f" should give the shape {wanted}, not {shape}")
        for (row, column), own in boxes.items():
            joints, poses = poses[: len(own)], poses[len(own) :]
            filled: dict[str, Any] = {field: joints if part == "hands" else joints[0]}
            found[row][column] = replace(found[row][column], **filled)

    def _loaded_detector(self) -> Detector:
        with self._loading:
            if isinstance(self._detector, Path) and self._detector.suffix.lower() == ".onnx":
                self._detector = Segmenter(self._detector, self.device)
            elif self._detector is None or isinstance(self._detector, Path):
                detector = MaskRCNN(self.device, self._detector, fast=self.fast)
                if self.convert and self.device.type == "cpu":
                    detector.offer_to(self.convert)
                self._detector = detector
            return self._detector


def _file(name: str | Path, option: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Correct ",
            Option(option),
            ", or leave it out for the default model.",
            field=option,
        )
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
    if instance.hands is not None and np.shape(instance.hands)[1:] != (PARTS["hands"].joints, 3):
        return f"hands of shape (n, {PARTS['hands'].joints}, 3), not {np.shape(instance.hands)}"
    if not all(np.isfinite(each).all() for each in (joints, instance.hands) if each is not None):
        return "finite joints; give one that is out of view a confidence of 0"
    return None
