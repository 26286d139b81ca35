"""Which files of a diffusers folder hoifast reads, whether the folder is on disk or on the hub."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hoifast.errors import InputError, Message, Option
from hoifast.loading.files import PICKLE_REMEDY, PICKLE_SUFFIXES, Incomplete, check_whole, read_json

INDEX = "model_index.json"
SCHEDULER = "scheduler/scheduler_config.json"
PREPROCESSOR = "feature_extractor/preprocessor_config.json"
SUPPORTED = "use a Stable Diffusion 1.x, 2.x or XL checkpoint"

# The index is only compared with these names. Nothing that it names is ever imported.
_PIPELINE = re.compile(r"(StableDiffusion(XL)?|LatentConsistencyModel)(Img2Img|Inpaint)?Pipeline(Legacy)?")
_NETWORKS = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL", "text_encoder": "CLIPTextModel"}
_XL_NETWORKS = _NETWORKS | {"text_encoder_2": "CLIPTextModelWithProjection"}
NETWORKS = tuple(_XL_NETWORKS)
_SHARD = r"-\d{5}-of-(\d{5})\.safetensors"
_UNCHECKED = Option("safety_checker", False)


@dataclass(frozen=True)
class Needs:
    """What is wanted of a folder besides its configs and tokenizers."""

    weights: Collection[str] = ()  # of these networks, as far as the model has them
    safety_checker: bool = False
    half: bool = False  # fp16 weights will do, so they are the ones to download

    def select(self, name: str, index: dict[str, Any], listing: Collection[str]) -> list[str]:
        """The wanted files among `listing`, the relative paths in the model `name`.

        Optional files come first, so a copy made in this order that has its last file is complete.
        """
        networks = _networks(name, index)
        optional, required = [], [SCHEDULER]
        for folder in ["tokenizer", "tokenizer_2"][: 1 + ("text_encoder_2" in networks)]:
            whole = f"{folder}/tokenizer.json" in listing
            vocabulary = ["tokenizer.json"] if whole else ["vocab.json", "merges.txt"]
            required += [f"{folder}/{file}" for file in ("tokenizer_config.json", *vocabulary)]
            optional += [f"{folder}/special_tokens_map.json", f"{folder}/added_tokens.json"]
        required += [f"{part}/config.json" for part in networks]
        required += [
            file for part in networks if part in self.weights for file in self._weights(part, listing)
        ]
        _require(name, required, listing, "use a complete copy of the model")

        if self.safety_checker and _declared(index, "safety_checker"):
            checker = [PREPROCESSOR, "safety_checker/config.json", *self._weights("safety_checker", listing)]
            _require(name, checker, listing, Message("restore its safety checker, or pass ", _UNCHECKED))
            required += checker
        return [file for file in optional if file in listing] + required

    def files_in(self, folder: Path) -> list[Path]:
        """The wanted files of a folder on disk, each checked to be whole. Full precision comes first."""
        if not (folder / INDEX).is_file():
            raise Incomplete(
                f"{folder} has no {INDEX}; give a diffusers folder, or the path of one .safetensors file"
            )
        listing = {path.relative_to(folder).as_posix() for path in folder.glob("*/*") if path.is_file()}
        needs = replace(self, half=False)
        files = [folder / file for file in needs.select(str(folder), read_json(folder / INDEX), listing)]
        for file in files:
            check_whole(file)
        return files

    def _weights(self, part: str, listing: Collection[str]) -> list[str]:
        """One part's weight file, or its shards and their index; else the name that is missing."""
        stem = (
            f"{part}/model" if "encoder" in part or "checker" in part else f"{part}/diffusion_pytorch_model"
        )
        for variant in (".fp16", "") if self.half and part != "vae" else ("", ".fp16"):
            for file in sorted(listing):
                if shard := re.fullmatch(rf"{re.escape(stem + variant)}{_SHARD}", file):
                    shards = [
                        f"{stem}{variant}-{i + 1:05}-of-{shard[1]}.safetensors" for i in range(int(shard[1]))
                    ]
                    return [f"{stem}.safetensors.index{variant}.json", *shards]
            if f"{stem}{variant}.safetensors" in listing:
                return [f"{stem}{variant}.safetensors"]
        return [f"{stem}.safetensors"]


@dataclass(frozen=True)
class WholePipeline(Needs):
    """Every part that the index names, for a family that diffusers runs."""

    weights: Collection[str] = NETWORKS

    def select(self, name: str, index: dict[str, Any], listing: Collection[str]) -> list[str]:
        parts = components(name, index)
        small = [
            file
            for file in sorted(listing)
            if file.partition("/")[0] in parts and file.endswith((".json", ".txt", ".model", ".jinja"))
            if ".index." not in file
        ]
        networks = [part for part in parts if not re.search("tokenizer|scheduler|processor|extractor", part)]
        weights = [
            file for part in networks for file in (f"{part}/config.json", *self._weights(part, listing))
        ]
        _require(name, weights, listing, "use a complete copy of the model")
        return list(dict.fromkeys(small + weights))


def components(name: str, index: dict[str, Any]) -> dict[str, list[str]]:
    """Each part's [library, class]."""
    parts = {part: entry for part, entry in index.items() if _declared(index, part)}
    for part, entry in parts.items():
        if len(entry) != 2 or entry[0] not in ("diffusers", "transformers"):
            raise InputError(f"{name} brings its own code for its {part}, and hoifast runs no model's code")
    return parts


def _declared(index: dict[str, Any], part: str) -> Any:
    """The class in an entry `[library, class]`, or None."""
    entry = index.get(part)
    return entry[-1] if isinstance(entry, list) and entry else None


def _networks(name: str, index: dict[str, Any]) -> dict[str, str]:
    """The model's networks, if it is of a kind that hoifast runs."""
    pipeline = index.get("_class_name")
    if not (match := _PIPELINE.fullmatch(str(pipeline))):
        raise InputError(f"{name} is a {pipeline or 'pipeline of no known kind'}; {SUPPORTED}")
    if str(_declared(index, "scheduler")).startswith("EDM"):
        raise InputError(f"{name} has EDM's noise schedule; {SUPPORTED}")
    networks = _XL_NETWORKS if match[2] else _NETWORKS
    for part, expected in networks.items():
        if (declared := _declared(index, part)) != expected:
            raise InputError(f"{name} has {declared or 'nothing'} as its {part}, not {expected}; {SUPPORTED}")
    return networks


def _require(name: str, files: list[str], listing: Collection[str], remedy: str) -> None:
    for file in files:
        if file in listing:
            continue
        if any(other.endswith(("/openvino_model.xml", "/model.onnx")) for other in listing):
            raise InputError(
                f"{name} is an OpenVINO or ONNX export: give the original model, which hoifast converts"
            )
        part = file.partition("/")[0]
        pickled = any(other.startswith(f"{part}/") and other.endswith(PICKLE_SUFFIXES) for other in listing)
        if pickled and file.endswith(".safetensors"):
            way_out = Message(" or pass ", _UNCHECKED) if part == "safety_checker" else ""
            raise Incomplete(f"{name} has its {part} only as a pickle, {PICKLE_REMEDY}", way_out)
        raise Incomplete(f"{name} lacks {file}; ", remedy)
