"""The models of a run: what its workers load, and how a resumed run knows that they are the same ones."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hoifast.errors import HoifastError, InputError, Message, Option
from hoifast.loading.bundle import bundle_of
from hoifast.loading.files import fingerprint
from hoifast.loading.source import place_of
from hoifast.loading.spec import PERCEPTION_OPTIONS, ModelSpec
from hoifast.perception import DEFAULT_CLIP, DEFAULT_SCORER
from hoifast_engines.errors import one_line

log = logging.getLogger(__name__)

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-base"
ADDED_IN_VERSION_2 = "revision", "detector_revision", "scorer", "scorer_revision"


@dataclass(frozen=True)
class FilterModel:
    """The detector or the scorer: an ONNX file, or a transformers model in a folder or on the hub."""

    option: str
    place: Path | str
    revision: str | None = None

    @classmethod
    def of(cls, option: str, given: str | Path) -> Self:
        refusal = InputError(
            f"{given} is no {option}: give a hub name, a transformers folder with .safetensors weights, an "
            ".onnx file, or mini",
            field=option,
        )
        try:
            place = getattr(bundle_of(given), option) or place_of(given)
        except InputError:
            raise refusal from None
        if isinstance(place, str):
            name, _, revision = place.partition("@")
            return cls(option, name, revision or None)
        if not _weights(place):
            raise refusal
        return cls(option, place)

    def __str__(self) -> str:
        return f"{self.place}@{self.revision}" if self.revision else str(self.place)

    def pinned(self, stored: dict[str, Any]) -> Self:
        if isinstance(self.place, Path):
            return self
        from huggingface_hub import hf_hub_download

        revision = self.revision or _stored_revision(stored, self.option, self.place)
        try:
            config = hf_hub_download(self.place, "config.json", revision=revision)
        except Exception as error:  # the hub's HTTP client, its Xet client and the disk share no base class
            cause = f"cannot download {self.place} ({one_line(error):.200})"
            raise HoifastError(
                f"{cause}: give a local copy as ", Option(self.option), field=self.option
            ) from error
        return replace(self, revision=Path(config).parent.name)

    def identity(self) -> dict[str, Any]:
        place = self.place
        label = place if isinstance(place, str) else _label(place.name, fingerprint(*_weights(place)))
        return {self.option: label, f"{self.option}_revision": self.revision}


@dataclass(frozen=True)
class WorkerSpec:
    """Paths are absolute, because Ray's workers start in another folder."""

    inpainting: ModelSpec
    detector: FilterModel
    scorer: FilterModel | None
    is_scorer_chosen: bool = True  # by the user, and not by default

    @classmethod
    def of(cls, detector: str | Path | None = None, scorer: str | Path | None = None, **options: Any) -> Self:
        """`options` are those of `Pipeline.load`. Local files are checked now, and nothing is downloaded."""
        spec, bundle = ModelSpec.of(**options, task="inpaint"), bundle_of(options.get("model"))
        if isinstance(place_of(spec.resolved().model or ""), Path):
            spec.locate()
        detecting = FilterModel.of("detector", detector or bundle.detector or DEFAULT_DETECTOR)
        if scorer == "none":
            return cls(spec, detecting, None)
        scoring = FilterModel.of("scorer", scorer or bundle.scorer or DEFAULT_SCORER)
        return cls(spec, detecting, scoring, is_scorer_chosen=bool(scorer))

    def pinned(self, stored: dict[str, Any], *, needs_scorer: bool) -> Self:
        """With each hub model at a commit: the one in a data set's `stored` settings, else today's."""
        revision = _stored_revision(stored, "model", self.inpainting.resolved().name)
        inpainting, detector = self.inpainting.pinned(revision), self.detector.pinned(stored)
        scorer = self._pinned_scorer(stored, needs_scorer or self.is_scorer_chosen)
        return type(self)(inpainting, detector, scorer)

    def _pinned_scorer(self, stored: dict[str, Any], is_needed: bool) -> FilterModel | None:
        """A default scorer is left out if it cannot be downloaded, or if the data set began without it."""
        if self.scorer is None or (stored and stored.get("scorer", "none") == "none" and not is_needed):
            return None
        if stored.get("scorer") == DEFAULT_CLIP and not self.is_scorer_chosen:  # the default of release 0.3.0
            return FilterModel("scorer", DEFAULT_CLIP).pinned(stored)
        try:
            return self.scorer.pinned(stored)
        except HoifastError as error:
            if stored or is_needed:
                raise
            log.warning(Message("This data set gets no verb scores: ", error.message, "."))
            return None

    def identity(self) -> dict[str, Any]:
        """What a data set stores of a pinned spec."""
        spec, adapter = self.inpainting.resolved(), self.inpainting.open_adapter()
        found = {k: v for k, v in self.inpainting.fingerprint().items() if k not in PERCEPTION_OPTIONS}
        loras = zip(spec.loras, found["loras"], strict=True)
        return found | {
            "model": found["model"] if found["revision"] else _label(spec.name or "", found["model"]),
            "loras": [f"{_label(lora.path.name, digest)}:{scale:g}" for lora, (digest, scale) in loras],
            "adapter": _label(adapter.path.name, found["adapter"]) if adapter else "none",
            "safety_checker": spec.safety_checker and spec.makes_photos,
            **self.detector.identity(),
            **(self.scorer.identity() if self.scorer else {"scorer": "none"}),
        }


def by_content(settings: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run must repeat: of local weights the content, and not the name."""

    def content(label: Any) -> Any:
        return list(map(content, label)) if isinstance(label, list) else str(label).rpartition("@")[2]

    named = "model", "loras", "adapter", "detector", "scorer"
    return {name: content(value) if name in named else value for name, value in settings.items()}


def _label(name: str, digest: str) -> str:
    """A file's name and digest. Its folder is left out, because data sets are shared."""
    return f"{name}@{digest[:12]}"


def _weights(place: Path) -> list[Path]:
    return [place] if place.suffix == ".onnx" else sorted(place.glob("*.safetensors"))


def _stored_revision(stored: dict[str, Any], option: str, name: str | None) -> str | None:
    revision = stored.get("revision" if option == "model" else f"{option}_revision")
    return revision if stored.get(option) == name and isinstance(revision, str) else None
