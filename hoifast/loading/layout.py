"""Which files of a diffusers folder hoifast reads, whether the folder is on disk or on the hub."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoifast.errors import InputError
from hoifast.loading.files import PICKLE_REMEDY, PICKLE_SUFFIXES, Incomplete, check_whole, read_json

INDEX = "model_index.json"
SCHEDULER = "scheduler/scheduler_config.json"
PREPROCESSOR = "feature_extractor/preprocessor_config.json"
SUPPORTED = "use a Stable Diffusion 1.x or 2.x checkpoint"

# The index is only compared with these names. Nothing that it names is ever imported.
_PIPELINES = (
    "StableDiffusionPipeline",
    "StableDiffusionImg2ImgPipeline",
    "StableDiffusionInpaintPipeline",
    "StableDiffusionInpaintPipelineLegacy",
)
_NETWORKS = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL", "text_encoder": "CLIPTextModel"}
_TOKENIZER_EXTRAS = ("tokenizer/special_tokens_map.json", "tokenizer/added_tokens.json")


@dataclass(frozen=True)
class Needs:
    """What is wanted of a folder besides its configs and tokenizer."""

    weights: bool
    safety_checker: bool

    def select(self, name: str, index: dict[str, Any], listing: Collection[str]) -> list[str]:
        """The wanted files among `listing`, the relative paths in the model `name`.

        Optional files come first, so a copy made in this order that has its last file is complete.
        """
        _check_architecture(name, index)
        vocabulary = ["tokenizer/tokenizer.json"]
        if vocabulary[0] not in listing:
            vocabulary = ["tokenizer/vocab.json", "tokenizer/merges.txt"]
        required = [SCHEDULER, "tokenizer/tokenizer_config.json", *vocabulary]
        required += [f"{part}/config.json" for part in _NETWORKS]
        if self.weights:
            required += [file for part in _NETWORKS for file in _weights(part, listing)]
        _require(name, required, listing, "use a complete copy of the model")

        if self.safety_checker and _declared(index, "safety_checker"):
            checker = [PREPROCESSOR, "safety_checker/config.json", *_weights("safety_checker", listing)]
            _require(name, checker, listing, "restore its safety checker, or pass --no-safety-checker")
            required += checker
        return [file for file in _TOKENIZER_EXTRAS if file in listing] + required

    def files_in(self, folder: Path) -> list[Path]:
        """The wanted files of a folder on disk, each checked to be whole."""
        if not (folder / INDEX).is_file():
            raise Incomplete(
                f"{folder} has no {INDEX}; give a diffusers folder, or the path of one .safetensors file"
            )
        listing = {path.relative_to(folder).as_posix() for path in folder.glob("*/*") if path.is_file()}
        files = [folder / file for file in self.select(str(folder), read_json(folder / INDEX), listing)]
        for file in files:
            check_whole(file)
        return files


def _declared(index: dict[str, Any], part: str) -> Any:
    """The class in an entry `[library, class]`, or None."""
    entry = index.get(part)
    return entry[-1] if isinstance(entry, list) and entry else None


def _check_architecture(name: str, index: dict[str, Any]) -> None:
    if (pipeline := index.get("_class_name")) not in _PIPELINES:
        raise InputError(f"{name} is a {pipeline or 'pipeline of no known kind'}; {SUPPORTED}")
    for part, expected in _NETWORKS.items():
        if (declared := _declared(index, part)) != expected:
            raise InputError(f"{name} has {declared or 'nothing'} as its {part}, not {expected}; {SUPPORTED}")


def _weights(part: str, listing: Collection[str]) -> list[str]:
    """One part's weight file or shards: in full precision, else in fp16, else the name that is missing."""
    stem = f"{part}/diffusion_pytorch_model" if part in ("unet", "vae") else f"{part}/model"
    for variant in (stem, f"{stem}.fp16"):
        if f"{variant}.safetensors" in listing:
            return [f"{variant}.safetensors"]
        for file in sorted(listing):
            if shard := re.fullmatch(rf"{re.escape(variant)}-\d{{5}}-of-(\d{{5}})\.safetensors", file):
                return [f"{variant}-{i + 1:05}-of-{shard[1]}.safetensors" for i in range(int(shard[1]))]
    return [f"{stem}.safetensors"]


def _require(name: str, files: list[str], listing: Collection[str], remedy: str) -> None:
    for file in files:
        if file in listing:
            continue
        part = file.partition("/")[0]
        pickled = any(other.startswith(f"{part}/") and other.endswith(PICKLE_SUFFIXES) for other in listing)
        if pickled and file.endswith(".safetensors"):
            way_out = " or pass --no-safety-checker" if part == "safety_checker" else ""
            raise Incomplete(f"{name} has its {part} only as a pickle, {PICKLE_REMEDY}{way_out}")
        raise Incomplete(f"{name} lacks {file}; {remedy}")
