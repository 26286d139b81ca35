"""The models of a run: what its workers load, and how a resumed run knows that they are the same ones."""

from pathlib import Path
from typing import Any

from hoifast.errors import InputError
from hoifast.loading.adapter import choose_adapter
from hoifast.loading.fingerprints import fingerprint, model_fingerprint
from hoifast.loading.source import DEFAULT_MODELS, MINI, Lora, locate, place_of

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-base"


class Models:
    """`options` are those of `Pipeline.load`. Local files are checked now, and nothing is downloaded."""

    def __init__(self, detector: str | Path | None = None, **options: Any) -> None:
        model = label = options.get("model") or DEFAULT_MODELS["inpaint"]
        mini, scale = model == "mini", options.get("adapter_lora", 1.0)
        if mini or isinstance(place_of(model), Path):
            source = locate(model, task="inpaint", safety_checker=False, config=options.get("model_config"))
            label = _named("mini" if mini else source.path.name, model_fingerprint(source))
            model = model if mini else source.path
        loras = [Lora.of(lora) for lora in options.get("loras", ())]
        adapter = choose_adapter(options.get("adapter"), model, scale)
        adapter_files = (
            [*adapter.controlnet.weights, *(adapter.lora.files if adapter.lora else ())] if adapter else []
        )
        self.has_adapter = adapter is not None
        self.detector, detector_label = _detector(detector or ("mini" if mini else DEFAULT_DETECTOR))

        # Paths are absolute, because Ray's workers start in another folder. Mini's lie in their own package.
        self.options: dict[str, Any] = options | {"model": model, "loras": loras}
        if adapter and options.get("adapter"):
            self.options["adapter"] = adapter.path
        if options.get("model_config"):
            self.options["model_config"] = place_of(options["model_config"])
        self.identity = {
            "model": label,
            "loras": [f"{_named(lora.path.name, fingerprint(*lora.files))}:{lora.scale:g}" for lora in loras],
            "adapter_lora": scale,
            "adapter": _named(adapter.path.name, fingerprint(*adapter_files)) if adapter else "none",
            "safety_checker": options.get("safety_checker", True) and not mini,
            "detector": detector_label,
        }


def _detector(name: str | Path) -> tuple[str, str]:
    """What to load, and its label."""
    refusal = InputError(
        f"{name} is no detector: give a transformers folder with .safetensors weights, a hub name such as "
        "facebook/detr-resnet-50, an ONNX segmenter, or mini"
    )
    try:
        place = MINI / "segmenter.onnx" if name == "mini" else place_of(name)
    except InputError:
        raise refusal from None
    if isinstance(place, str):
        return place, place
    files = [place] if place.suffix == ".onnx" else sorted(place.glob("*.safetensors"))
    if not files:
        raise refusal
    return "mini" if name == "mini" else str(place), _named(place.name, fingerprint(*files))


def _named(name: str, content: str) -> str:
    """The name without its folder, so that a shared data set shows no one's folders, and the content."""
    return f"{name}@{content[:12]}"


def unnamed(setting: str, value: Any) -> Any:
    """What a resumed run must repeat of a stored setting: of local weights the content, and not the name."""
    if setting not in ("model", "loras", "adapter", "detector"):
        return value
    return [str(label).rpartition("@")[2] for label in (value if isinstance(value, list) else [value])]
