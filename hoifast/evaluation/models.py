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
from hoifast.perception.verbs import ClipScorer, load_scorer
from hoifast.runtime.registry import find_device

OPTIONS: dict[str, str] = {  # by a model's role
    "detector": "detector",
    **{name: part.option for name, part in PARTS.items()},
    **{name: name for name in ("clip", "scorer", "inception", "dino")},
}
LARGE_DINO = "facebook/dinov2-large"
_DOWNLOADS: dict[str, Callable[[], Path]] = {
    "detector": fetch_weights,
    **{name: partial(fetch_model, part) for name, part in PARTS.items()},
    "inception": partial(fetch_weights, URL_INCEPTION_V3, "inception"),
}

Choice = str | Path | None


@dataclass
class FoundModels:
    extractors: dict[str, Extractor] = field(default_factory=dict)  # by role; "body" has all the poses
    names: dict[str, str] = field(default_factory=dict)  # of the models that were found
    missing: dict[str, str] = field(default_factory=dict)  # why the others were not


class Models:
    """The models that measure: files, and for `clip`, `dino` and `scorer` also folders or hub names.

    `choices` are named by the values of `OPTIONS`. None is the default, and "none" does without. `scorer`
    judges verbs in place of `clip`. A `bundle` has the defaults, and then nothing is downloaded unasked.
    `mini=True` is short for the built-in one.
    """

    def __init__(
        self, *, bundle: Choice = None, mini: bool = False, device: str = "auto", **choices: Choice
    ) -> None:
        self.bundle, self.device = MINI if mini else bundle, find_device(device)
        if self.bundle and not bundle_of(self.bundle).model_dump(exclude_defaults=True):
            raise InputError(f"{bundle} brings no models that measure: leave ", Option("model"), " out")
        self.given = {option: each for option, each in choices.items() if each is not None}
        for option, each in self.given.items():
            if option not in OPTIONS.values():
                raise InputError(f"there is no option {option!r}: choose among {', '.join(OPTIONS.values())}")
            kind = "folder" if _is_encoder(option, each) else "file"
            is_there = os.path.isdir if kind == "folder" else os.path.isfile
            if not (each == "none" or is_there(absolute(each)) or (kind == "folder" and is_hub_name(each))):
                remedy = "correct ", Option(option), ", or leave it out"
                raise InputError(f"there is no {kind} {each}: ", *remedy, field=option)

    def find(self, wanted: Collection[str]) -> FoundModels:
        """Downloads what it must of the `wanted` keys of `OPTIONS`. The large ones load when first used."""
        found, files = FoundModels(), dict[str, Path]()
        scores_by_clip = "scorer" not in self.given and not self.bundle
        for role in (role for role in OPTIONS if role in wanted):
            source = "clip" if role == "scorer" and scores_by_clip else role
            needs = ["detector", "body", source] if role in (*PARTS, "scorer") else []
            if lacking := [found.missing[need] for need in needs if need in found.missing]:
                found.missing[role] = lacking[0]
                continue
            try:
                files[role], found.names[role] = self._locate(source)
            except HoifastError as error:
                found.missing[role] = error.message

        extractors, device = found.extractors, self.device
        if "body" in files:
            extractors["body"] = Poses(files["detector"], {p: files[p] for p in PARTS if p in files}, device)
        if "clip" in files:
            extractors["clip"] = Embeddings(clip := ClipEncoder(files["clip"], device, "clip"))
        if "scorer" in files:
            scorer = ClipScorer(clip) if scores_by_clip else load_scorer(files["scorer"], device)
            extractors["scorer"] = Verbs(scorer, device)
        if "inception" in files:
            extractors["inception"] = Inception(files["inception"], device)
        if "dino" in files:
            extractors["dino"] = Embeddings(DinoEncoder(files["dino"], device, "dino"))
        return found

    def _locate(self, role: str) -> tuple[Path, str]:
        """Its file or folder, and the name to report."""
        given = self.given.get(option := OPTIONS[role])
        if given == "none":
            raise HoifastError(Option(option), " is none")
        if given is None and (file := getattr(bundle_of(self.bundle), option, None)):
            return file, f"{file.parent.name}'s {file.name}"
        if given is None and role == "dino":
            raise HoifastError("it is optional: give ", Option(option, LARGE_DINO), ", or a smaller one")
        if given is None and self.bundle:
            raise HoifastError(f"{Path(self.bundle).name} has no such model: give ", Option(option))
        if _is_encoder(option, name := given or DEFAULT_CLIP) and is_hub_name(name):
            return fetch_encoder(name, option), str(name)
        path = _DOWNLOADS[role]() if given is None else absolute(given)
        return path, path.name


def _is_encoder(option: str, given: str | Path) -> bool:
    """Whether it is a transformers model, in a folder or on the hub."""
    return option in ("clip", "dino") or (option == "scorer" and not str(given).endswith(".onnx"))
