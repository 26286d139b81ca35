"""An adapter folder: GeCHO's ControlNet and LoRA for one inpainting architecture. torch is not imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from hoifast.errors import InputError, check_version
from hoifast.files import absolute, exists
from hoifast.loading.files import read_header, read_json
from hoifast.loading.source import Lora, Part

VERSION = 1
MANIFEST = "adapter.json"
CONTROLNET = "controlnet/diffusion_pytorch_model.safetensors"
LORA = "lora/adapter_model.safetensors"

# What a ControlNet and a LoRA share with their U-Net, with diffusers' value where a config is silent.
_ARCHITECTURE = {
    "in_channels": 4,
    "block_out_channels": [320, 640, 1280, 1280],
    "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
    "layers_per_block": 2,
    "cross_attention_dim": 1280,
    "attention_head_dim": 8,
    "use_linear_projection": False,
}


def architecture(unet_config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: unet_config.get(name, default) for name, default in _ARCHITECTURE.items()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal["hoifast-adapter"] = "hoifast-adapter"
    version: int = VERSION
    base_model: str  # a hub name or a file's name, never a path
    architecture: dict[str, Any]
    training: dict[str, dict[str, Any]] = {}  # each stage's settings, for the record


@dataclass(frozen=True)
class Adapter:
    path: Path
    manifest: Manifest
    controlnet: Part
    lora: Lora | None  # None before the second stage

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = absolute(folder)
        if not exists(path / MANIFEST):
            raise InputError(f"{folder} has no {MANIFEST}: give a folder that `hoifast train` wrote")
        stored = read_json(path / MANIFEST)
        check_version(stored.get("version"), VERSION, f"the adapter {folder}")
        try:
            manifest = Manifest.model_validate(stored)
        except ValidationError:
            raise InputError(f"{path / MANIFEST} is damaged: copy the adapter again") from None
        weights = path / CONTROLNET
        controlnet = Part(weights.with_name("config.json"), (weights,))
        read_json(controlnet.config)
        read_header(weights)
        if not exists((path / LORA).parent) and "lora" not in manifest.training:
            return cls(path, manifest, controlnet, None)
        read_json((path / LORA).with_name("adapter_config.json"))  # without it, alpha would be unknown
        return cls(path, manifest, controlnet, Lora(path / LORA))

    def check_fits(self, unet_config: Mapping[str, Any]) -> None:
        for name, value in architecture(unet_config).items():
            if (own := self.manifest.architecture.get(name)) != value:
                base = self.manifest.base_model
                raise InputError(
                    f"the adapter {self.path} is for another architecture ({name} is {own} there and "
                    f"{value} in this model): use it with {base}, or train one for this model"
                )
