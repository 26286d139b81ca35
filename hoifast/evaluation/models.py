"""Finds the models that measure. One that cannot be had costs only the metrics that need it."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

from hoifast.errors import HoifastError, InputError
from hoifast.evaluation.extractors import FILES, Clip, Dino, Extractor, Inception, Poses
from hoifast.files import absolute, exists
from hoifast.loading.source import HUB_NAME, MINI
from hoifast.perception.maskrcnn import fetch_weights
from hoifast.perception.parts import PARTS
from hoifast.perception.pose import fetch_model
from hoifast.runtime.registry import find_device

CLIP = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"
OPTIONS: dict[str, str] = {
    "detector": "--detector",
    **{name: "--" + part.option.replace("_", "-") for name, part in PARTS.items()},
    **{name: f"--{name}" for name in ("clip", "inception", "dino")},
}
_ON_THE_HUB = ("clip", "dino")
_OF_MINI = {"detector": MINI / "segmenter.onnx", "body": MINI / "pose.onnx"}
_DOWNLOADS: dict[str, Callable[[], Path]] = {
    "detector": fetch_weights,
    **{name: partial(fetch_model, part) for name, part in PARTS.items()},
    "inception": partial(fetch_weights, URL_INCEPTION_V3, "inception"),
}

Choice = str | Path | None  # None is the default, and "none" does without


@dataclass
class Instruments:
    extractors: dict[str, Extractor] = field(default_factory=dict)  # "body", "clip", "inception", "dino"
    names: dict[str, str] = field(default_factory=dict)  # of the models that were found
    missing: dict[str, str] = field(default_factory=dict)  # why the others were not


class Models:
    """Files, and for `clip` and `dino` folders or hub names. With `mini` nothing is downloaded unasked."""

    def __init__(
        self,
        *,
        mini: bool = False,
        device: str = "auto",
        detector: Choice = None,
        pose_model: Choice = None,
        hand_model: Choice = None,
        animal_model: Choice = None,
        clip: Choice = None,
        inception: Choice = None,
        dino: Choice = None,
    ) -> None:
        self.mini, self.device = mini, find_device(device)
        choices = detector, pose_model, hand_model, animal_model, clip, inception, dino
        self.given = {role: each for role, each in zip(OPTIONS, choices, strict=True) if each is not None}
        for role, each in self.given.items():
            owner = str(each).partition("/")[0]  # "models/clpi" beside a folder "models" is a typing error
            hub_name = role in _ON_THE_HUB and HUB_NAME.fullmatch(str(each)) and not exists(absolute(owner))
            kind, is_there = ("folder", os.path.isdir) if role in _ON_THE_HUB else ("file", os.path.isfile)
            if each != "none" and not hub_name and not is_there(absolute(each)):
                raise InputError(f"there is no {kind} {each}: correct {OPTIONS[role]}, or leave it out")

    def find(self, wanted: Collection[str]) -> Instruments:
        """Downloads what it must of the `wanted` keys of `OPTIONS`, and loads nothing."""
        found, files = Instruments(), {}
        for role in (role for role in OPTIONS if role in wanted):
            if role in PARTS and (reason := found.missing.get("body") or found.missing.get("detector")):
                found.missing[role] = reason
                continue
            try:
                files[role], found.names[role] = self._locate(role)
            except HoifastError as error:
                found.missing[role] = str(error)
        if "body" in files:
            poses = {part: files[part] for part in PARTS if part in files}
            found.extractors["body"] = Poses(files["detector"], poses, self.device)
        for role, kind in ("clip", Clip), ("inception", Inception), ("dino", Dino):
            if role in files:
                found.extractors[role] = kind(files[role], self.device)
        return found

    def _locate(self, role: str) -> tuple[Path, str]:
        given, option = self.given.get(role), OPTIONS[role]
        if given == "none":
            raise HoifastError(f"{option} is none")
        if given is not None:
            path = absolute(given)
            return (path, path.name) if exists(path) else (_fetch(str(given), option), str(given))
        if self.mini and role in _OF_MINI:
            return _OF_MINI[role], f"mini's {_OF_MINI[role].name}"
        if role == "dino":
            raise HoifastError("it is optional: give --dino facebook/dinov2-large, or a smaller one")
        if self.mini:
            raise HoifastError(f"mini has no such model: give {option}")
        if role == "clip":
            return _fetch(CLIP, option), CLIP
        path = _DOWNLOADS[role]()
        return path, path.name


def _fetch(name: str, option: str) -> Path:
    try:
        folder = Path(snapshot_download(name, allow_patterns=FILES))
    except Exception as error:  # the hub's HTTP client, its Xet client and the disk share no base class
        raise HoifastError(
            f"{name} cannot be downloaded ({type(error).__name__}): give {option} a local copy"
        ) from error
    if not any(folder.glob("*.safetensors")):
        raise HoifastError(f"no weights in safetensors came with {name}: give {option} a local copy")
    return folder
