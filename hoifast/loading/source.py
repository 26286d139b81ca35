"""Turns what the user gave as a model or a LoRA into checked local files.

Neither torch nor diffusers is imported here, so a refusal comes at once.
"""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hoifast.errors import InputError, Option
from hoifast.files import absolute, exists
from hoifast.loading.files import PICKLE_SUFFIXES, Incomplete, fingerprint, read_header, read_json
from hoifast.loading.layout import INDEX, NETWORKS, SUPPORTED, Needs
from hoifast.loading.single_file_header import CONFIGS, SingleFile

ModelTask = Literal["generate", "inpaint"]
DEFAULT_MODEL = CONFIGS[1, 4]
DEFAULT_MODELS: dict[ModelTask, str] = {"generate": DEFAULT_MODEL, "inpaint": CONFIGS[2, 9]}

HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_VAE_WEIGHTS = "diffusion_pytorch_model.safetensors"
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".yaml", ".git", *PICKLE_SUFFIXES)


@dataclass(frozen=True)
class Lora:
    """A LoRA's `.safetensors` file, and the scale at which it is merged."""

    path: Path
    scale: float = 1.0
    alias: str | None = None  # what a prompt's tag calls it, if not by its file's name

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", absolute(self.path))
        if not math.isfinite(self.scale):
            raise InputError(f"the LoRA {self.path} has the scale {self.scale}; give a finite number")
        if not read_header(self.path).is_lora:
            raise InputError(
                f"{self.path} holds no LoRA weights; if it is a model, give it as ", Option("model")
            )

    @classmethod
    def parse(cls, given: "Lora | str | Path") -> "Lora":
        """From `PATH[:SCALE]`. A text that names a file is all path, whatever colons it has."""
        if isinstance(given, Lora):
            return given
        path, colon, tail = (text := str(given)).rpartition(":")
        if not colon or exists(absolute(text)) or not exists(absolute(path)):
            return cls(Path(text))
        try:
            scale = float(tail)
        except ValueError:
            raise InputError(f"the LoRA scale {tail!r} is not a number; write PATH or PATH:0.8") from None
        return cls(Path(path), scale)

    @property
    def name(self) -> str:
        """As a prompt's tag has it."""
        return self.alias or self.path.stem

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
    single_file: bool = False  # in the original key layout, with a config that is borrowed

    @property
    def variant(self) -> str | None:
        return "fp16" if ".fp16" in self.weights[0].name and not self.single_file else None


@dataclass(frozen=True)
class Source:
    path: Path  # the folder or single file
    configs: Path  # the diffusers folder that has the configs and the tokenizers
    inpainting: bool
    unet: Part
    vae: Part
    text_encoder: Part
    text_encoder_2: Part | None = None  # SDXL's
    safety_checker: Part | None = None
    revision: str | None = None  # the commit of a hub model
    single_file: SingleFile | None = None  # None for a folder
    configs_chosen: bool = True  # False where they are only the usual ones of the file's family

    @property
    def files(self) -> tuple[Path, ...]:
        """Everything that the U-Net and the VAE are made from."""
        return tuple(
            dict.fromkeys([self.unet.config, *self.unet.weights, self.vae.config, *self.vae.weights])
        )

    def fingerprint(self) -> str:
        second = self.text_encoder_2.weights if self.text_encoder_2 else ()
        return fingerprint(*self.files, *self.text_encoder.weights, *second)


def locate(
    model: str | Path,
    *,
    task: ModelTask | None = None,
    safety_checker: bool = True,
    config: str | Path | None = None,
    vae: str | Path | None = None,
    half: bool = False,
) -> Source:
    """Finds a diffusers folder, a `.safetensors` file or a hub name, downloading what is needed.

    An inpainting one cannot `generate`. `config` is the diffusers folder or hub name that lends a
    single file its configs and tokenizers. With `half`, a download takes fp16 weights where there are any.
    """
    place = place_of(model)
    if isinstance(place, Path) and not place.is_dir():
        source = _single_file(place, config, borrows_vae=vae is None)
    elif config is not None:
        raise InputError(
            Option("model_config"), f" goes with a single .safetensors file; {model} has its own configs"
        )
    else:
        weights = [name for name in NETWORKS if name != "vae" or vae is None]
        source = _folder(place, Needs(weights, safety_checker, half))
    if task == "generate" and source.inpainting:
        raise InputError(f"{model} is an inpainting checkpoint: give a text-to-image one")
    return source if vae is None else replace(source, vae=_other_vae(vae, source.vae))


def locate_default_checker(half: bool = False) -> Part:
    """The default model's safety checker, without its other weights."""
    checker = _folder(DEFAULT_MODEL, Needs(safety_checker=True, half=half)).safety_checker
    assert checker is not None
    return checker


def _folder(place: Path | str, needs: Needs) -> Source:
    if isinstance(place, Path):
        folder, revision = place, None
    else:
        from hoifast.loading.hub import fetch  # 0.4 s of imports that a local model does without

        folder = fetch(place, needs)
        revision = folder.name
    files = needs.files_in(folder)
    parts = {
        config.parent.name: Part(
            config,
            tuple(file for file in files if file.parent == config.parent and file.suffix == ".safetensors"),
        )
        for config in files
        if config.name == "config.json"
    }
    inpainting = _inpaints(folder, read_json(parts["unet"].config).get("in_channels", 4))
    return Source(folder, folder, inpainting, **parts, revision=revision)  # type: ignore[arg-type]


def _single_file(path: Path, config: str | Path | None, borrows_vae: bool) -> Source:
    """A file without a VAE takes the one that goes with its configs."""
    held = SingleFile.of(path)
    inpainting = _inpaints(path, held.in_channels)
    borrowed = ["vae"] if borrows_vae and not held.has_vae else []
    place = place_of(CONFIGS[held.version, held.in_channels] if config is None else config)
    try:
        lender = _folder(place, Needs(borrowed))
    except Incomplete as error:
        if not borrowed:
            raise
        raise InputError(f"{path} has no VAE, so give one as ", Option("vae"), ": ", error.message) from None
    if (held.version == "xl") != (lender.text_encoder_2 is not None):
        raise InputError(Option("model_config"), f" is for another family than {path}: leave it out")
    parts: dict[str, Any] = {
        name: Part(part.config, (path,), single_file=True)
        for name in NETWORKS
        if (part := getattr(lender, name)) and name not in borrowed
    }
    return replace(
        lender,
        **parts,
        path=path,
        inpainting=inpainting,
        revision=None,
        single_file=held,
        configs_chosen=config is not None,
    )


def _other_vae(vae: str | Path, own: Part) -> Part:
    """A file takes the config of the checkpoint's `own` VAE. A folder or a hub model has its own."""
    place = place_of(vae)
    if isinstance(place, str):
        from hoifast.loading.hub import fetch_files

        place = fetch_files(place, ["config.json", _VAE_WEIGHTS])
    elif place.name == _VAE_WEIGHTS and place.with_name("config.json").is_file():
        place = place.parent
    if not place.is_dir():
        part = Part(own.config, (place,), single_file=True)
    else:
        folder = place / "vae" if (place / INDEX).is_file() else place
        half = folder / _VAE_WEIGHTS.replace(".", ".fp16.")
        full = folder / _VAE_WEIGHTS
        part = Part(folder / "config.json", (half if half.is_file() and not full.is_file() else full,))
    if not read_header(part.weights[0]).mentions("decoder.conv_in."):
        raise InputError(f"{part.weights[0]} holds no VAE", field="vae")
    scales = [read_json(each.config).get("scaling_factor", 0.18215) for each in (part, own)]
    if scales[0] != scales[1]:
        raise InputError(
            f"{vae} is a VAE of another family: its latents' scale is {scales[0]}, not {scales[1]}",
            field="vae",
        )
    return part


def _inpaints(path: Path, in_channels: int) -> bool:
    if in_channels not in (4, 9):  # the latent; or that, a mask and the masked image's latent
        raise InputError(f"{path} has a U-Net with {in_channels} input channels, not 4 or 9; {SUPPORTED}")
    return in_channels == 9


def place_of(model: str | Path) -> Path | str:
    """A path that exists, or a hub name, which may end in `@REVISION`."""
    path = absolute(model)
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
        "give a diffusers folder, a .safetensors file, or a hub name such as OWNER/NAME"
    )
