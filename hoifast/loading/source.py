"""Turns what the user gave as a model or a LoRA into checked local files.

Neither torch nor diffusers is imported here, so a refusal comes at once.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hoifast.errors import InputError
from hoifast.files import absolute, exists
from hoifast.loading.family import CONFIGS, Family
from hoifast.loading.files import PICKLE_SUFFIXES, read_header, read_json
from hoifast.loading.layout import SUPPORTED, Needs

ModelTask = Literal["generate", "inpaint"]
DEFAULT_MODEL = CONFIGS[1, 4]
DEFAULT_MODELS: dict[ModelTask, str] = {"generate": DEFAULT_MODEL, "inpaint": CONFIGS[2, 9]}
MINI = Path(__file__).absolute().parents[1] / "mini"

HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".yaml", ".git", *PICKLE_SUFFIXES)


@dataclass(frozen=True)
class Lora:
    path: Path
    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", absolute(self.path))
        if not math.isfinite(self.scale):
            raise InputError(f"the LoRA {self.path} has the scale {self.scale}; give a finite number")
        if not read_header(self.path).mentions("lora_", "lora."):
            raise InputError(f"{self.path} holds no LoRA weights; if it is a model, pass it with --model")

    @classmethod
    def of(cls, given: "Lora | str | Path") -> "Lora":
        return given if isinstance(given, Lora) else cls.parse(str(given))

    @classmethod
    def parse(cls, text: str) -> "Lora":
        """From `PATH[:SCALE]`. A text that names a file is all path, whatever colons it has."""
        path, colon, tail = text.rpartition(":")
        if not colon or exists(absolute(text)) or not exists(absolute(path)):
            return cls(Path(text))
        try:
            scale = float(tail)
        except ValueError:
            raise InputError(f"the LoRA scale {tail!r} is not a number; write PATH or PATH:0.8") from None
        return cls(Path(path), scale)

    @property
    def files(self) -> tuple[Path, ...]:
        """The weights, then the config in which peft keeps their alpha, if peft saved them."""
        config = self.path.with_name("adapter_config.json")
        from_peft = self.path.name == "adapter_model.safetensors" and config.is_file()
        return (self.path, config) if from_peft else (self.path,)


@dataclass(frozen=True)
class Part:
    """The files of one network."""

    config: Path
    weights: tuple[Path, ...]


@dataclass(frozen=True)
class Source:
    path: Path  # the folder or single file
    configs: Path  # the diffusers folder that has the configs and the tokenizer
    inpainting: bool
    unet: Part
    vae: Part
    text_encoder: Part
    safety_checker: Part | None = None
    family: Family | None = None  # of a single file
    revision: str | None = None  # the commit of a hub model
    configs_chosen: bool = True  # False where they are only the usual ones of the file's family

    @property
    def files(self) -> tuple[Path, ...]:
        """Everything that the U-Net and the VAE are made from."""
        return tuple(
            dict.fromkeys([self.unet.config, *self.unet.weights, self.vae.config, *self.vae.weights])
        )


def locate(
    model: str | Path | None,
    *,
    task: ModelTask | None = None,
    safety_checker: bool = True,
    config: str | Path | None = None,
) -> Source:
    """Finds a diffusers folder, a `.safetensors` file, a hub name or "mini", downloading what is needed.

    None is the default model of `task`, and a checkpoint for the other task is refused. `config` is the
    diffusers folder or hub name that lends a single file its configs and tokenizer.
    """
    model = DEFAULT_MODELS[task or "generate"] if model is None else model
    source = _locate(MINI / (task or "generate") if model == "mini" else model, safety_checker, config)
    if task == "generate" and source.inpainting:
        raise InputError(f"{model} is an inpainting checkpoint: give a text-to-image one")
    if task == "inpaint" and not source.inpainting:
        raise InputError(f"{model} is no inpainting checkpoint: give one, such as {DEFAULT_MODELS[task]}")
    return source


def _locate(model: str | Path, safety_checker: bool, config: str | Path | None) -> Source:
    place = place_of(model)
    if isinstance(place, Path) and not place.is_dir():
        return _single_file(place, config)
    if config is not None:
        raise InputError(f"{model} has its own configs; --model-config goes with a single .safetensors file")

    needs = Needs(weights=True, safety_checker=safety_checker)
    folder = _folder(place, needs)
    files = needs.files_in(folder)
    unet, vae, text, checker = (
        _part(folder, name, files) for name in ("unet", "vae", "text_encoder", "safety_checker")
    )
    inpainting = _inpaints(folder, read_json(unet.config).get("in_channels", 4))
    revision = None if isinstance(place, Path) else folder.name
    return Source(
        folder, folder, inpainting, unet, vae, text, checker if checker.weights else None, revision=revision
    )


def locate_default_checker() -> Part:
    """The default model's safety checker, without its other weights."""
    needs = Needs(weights=False, safety_checker=True)
    folder = _folder(DEFAULT_MODEL, needs)
    return _part(folder, "safety_checker", needs.files_in(folder))


def _part(folder: Path, name: str, files: list[Path]) -> Part:
    weights = (file for file in files if file.parent.name == name and file.suffix == ".safetensors")
    return Part(folder / name / "config.json", tuple(weights))


def _single_file(path: Path, config: str | Path | None) -> Source:
    family = Family.of(path)
    inpainting = _inpaints(path, family.in_channels)
    needs = Needs(weights=False, safety_checker=False)
    configs = _folder(
        place_of(CONFIGS[family.version, family.in_channels] if config is None else config), needs
    )
    needs.files_in(configs)
    unet, vae, text = (
        Part(configs / name / "config.json", (path,)) for name in ("unet", "vae", "text_encoder")
    )
    return Source(
        path, configs, inpainting, unet, vae, text, family=family, configs_chosen=config is not None
    )


def _inpaints(path: Path, in_channels: int) -> bool:
    if in_channels not in (4, 9):  # the latent; or that, a mask and the masked image's latent
        raise InputError(f"{path} has a U-Net with {in_channels} input channels, not 4 or 9; {SUPPORTED}")
    return in_channels == 9


def place_of(model: str | Path) -> Path | str:
    """A path that exists, or a hub name, which may end in `@REVISION`."""
    path = MINI / "generate" if model == "mini" else absolute(model)
    if model and exists(path):
        return path
    name = model.partition("@")[0] if isinstance(model, str) else ""
    if HUB_NAME.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        # "models/sd51" beside a folder "models" is a typing error. But a clone of the default model is a
        # folder with its owner's name, and must not hide it.
        owner = name.partition("/")[0]
        if not exists(Path(owner)) or any(known.startswith(f"{owner}/") for known in CONFIGS.values()):
            return str(model)
    raise InputError(
        f"there is no file or folder {str(model)!r}; "
        "give a diffusers folder, a .safetensors file, a hub name such as OWNER/NAME, or mini"
    )


def _folder(place: Path | str, needs: Needs) -> Path:
    if isinstance(place, Path):
        return place
    from hoifast.loading.hub import fetch  # 0.4 s of imports that a local model does without

    return fetch(place, needs)
