"""Finds the models that measure. One that cannot be had costs only the metrics that need it."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

from hoifast.errors import HoifastError, InputError, Option
from hoifast.evaluation.extractors import Embeddings, Extractor, Inception, Poses, Verbs
from hoifast.files import absolute
from hoifast.loading.bundle import MINI, bundle_of
from hoifast.perception.encoders import DEFAULT_CLIP, ClipEncoder, DinoEncoder, fetch_encoder, is_hub_name
from hoifast.perception.maskrcnn import fetch_weights
from hoifast.perception.parts import PARTS
from hoifast.perception.pose import fetch_model
from hoifast.perception.verbs import ClipScorer, OnnxScorer
from hoifast.runtime.registry import find_device

OPTIONS: dict[str, str] = {  # by a model's role
    "detector": "detector",
    **{name: part.option for name, part in PARTS.items()},
    **{name: name for name in ("clip", "scorer", "inception", "dino")},
}
_ON_THE_HUB = ("clip", "dino")
_DOWNLOADS: dict[str, Callable[[], Path]] = {
    "detector": fetch_weights,
    **{name: partial(fetch_model, part) for name, part in PARTS.items()},
    "inception": partial(fetch_weights, URL_INCEPTION_V3, "inception"),
}

Choice = str | Path | None  # None is the default, and "none" does without


@dataclass
class FoundModels:
    extractors: dict[str, Extractor] = field(default_factory=dict)  # by role; "body" has all the poses
    names: dict[str, str] = field(default_factory=dict)  # of the models that were found
    missing: dict[str, str] = field(default_factory=dict)  # why the others were not


class Models:
    """The models that measure: files, and for `clip` and `dino` folders or hub names.

    `scorer` is an ONNX verb classifier, in place of `clip`. A `bundle` has the defaults, and then nothing is
    downloaded unasked. `mini=True` is short for the built-in one.
    """

    def __init__(
        self,
        *,
        bundle: str | Path | None = None,
        mini: bool = False,
        device: str = "auto",
        detector: Choice = None,
        pose_model: Choice = None,
        hand_model: Choice = None,
        animal_model: Choice = None,
        clip: Choice = None,
        scorer: Choice = None,
        inception: Choice = None,
        dino: Choice = None,
    ) -> None:
        self.bundle, self.device = MINI if mini else bundle, find_device(device)
        if self.bundle and not bundle_of(self.bundle).model_dump(exclude_defaults=True):
            raise InputError(f"{bundle} brings no models that measure: leave ", Option("model"), " out")
        choices = detector, pose_model, hand_model, animal_model, clip, scorer, inception, dino
        self.given = {role: each for role, each in zip(OPTIONS, choices, strict=True) if each is not None}
        for role, each in self.given.items():
            kind, is_there = ("folder", os.path.isdir) if role in _ON_THE_HUB else ("file", os.path.isfile)
            if (
                each != "none"
                and not (role in _ON_THE_HUB and is_hub_name(each))
                and not is_there(absolute(each))
            ):
                option = Option(OPTIONS[role])
                raise InputError(
                    f"there is no {kind} {each}: correct ", option, ", or leave it out", field=option.name
                )

    def find(self, wanted: Collection[str]) -> FoundModels:
        """Downloads what it must of the `wanted` keys of `OPTIONS`. The large ones load when first used."""
        found, files = FoundModels(), dict[str, Path]()
        scores_by_clip = "scorer" not in self.given and not self.bundle
        for role in (role for role in OPTIONS if role in wanted):
            needs = ["detector", "body"] if role in (*PARTS, "scorer") else []
            needs += ["clip"] if role == "scorer" and scores_by_clip else []
            if lacking := [found.missing[need] for need in needs if need in found.missing]:
                found.missing[role] = lacking[0]
            elif role == "scorer" and scores_by_clip:
                found.names[role] = found.names["clip"]
            else:
                try:
                    files[role], found.names[role] = self._locate(role)
                except HoifastError as error:
                    found.missing[role] = error.message

        extractors, device = found.extractors, self.device
        if "body" in files:
            extractors["body"] = Poses(files["detector"], {p: files[p] for p in PARTS if p in files}, device)
        if "clip" in files:
            extractors["clip"] = Embeddings(clip := ClipEncoder(files["clip"], device, "clip"))
        if "scorer" in found.names:
            extractors["scorer"] = Verbs(
                ClipScorer(clip) if scores_by_clip else OnnxScorer(files["scorer"], device), device
            )
        if "inception" in files:
            extractors["inception"] = Inception(files["inception"], device)
        if "dino" in files:
            extractors["dino"] = Embeddings(DinoEncoder(files["dino"], device, "dino"))
        return found

    def _locate(self, role: str) -> tuple[Path, str]:
        """Its file or folder, and the name to report."""
        given, option = self.given.get(role), OPTIONS[role]
        if given == "none":
            raise HoifastError(Option(option), " is none")
        if given is None and (file := getattr(bundle_of(self.bundle), option, None)):
            return file, f"{file.parent.name}'s {file.name}"
        if given is None and role == "dino":
            raise HoifastError(
                "it is optional: give ", Option(option, "facebook/dinov2-large"), ", or a smaller one"
            )
        if given is None and self.bundle:
            raise HoifastError(f"{Path(self.bundle).name} has no such model: give ", Option(option))
        if role in _ON_THE_HUB and is_hub_name(name := given or DEFAULT_CLIP):
            return fetch_encoder(name, option), str(name)
        path = _DOWNLOADS[role]() if given is None else absolute(given)
        return path, path.name
