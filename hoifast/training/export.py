"""Writes a stage's result into the adapter folder. Each network's folder appears whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diffusers import ControlNetModel
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save
from torch import Tensor

from hoifast.errors import HoifastError, Option
from hoifast.loading.adapter import CONTROLNET, LORA, Manifest
from hoifast.run_folder import scratch_folder
from hoifast.training.config import RunConfig
from hoifast_engines.selection import DTYPES
from hoifast_engines.storage import atomic_write


def export_controlnet(config: RunConfig, controlnet: ControlNetModel) -> None:
    with _whole_folder(config.output / CONTROLNET) as weights:
        controlnet.save_config(weights.parent)
        _write_weights(weights, controlnet.state_dict(), config, {})
        _write_manifest(config, _with_stage(config))  # before the rename, so that a rerun can finish


def export_lora(config: RunConfig, lora: PeftModel) -> None:
    assert config.controlnet
    if not (config.output / CONTROLNET).exists():
        _write_manifest(config, config.manifest)
        with _whole_folder(config.output / CONTROLNET) as weights:
            for file in config.controlnet.config, *config.controlnet.weights:
                shutil.copyfile(file, weights.with_name(file.name))
    peft_config = lora.active_peft_config
    # diffusers' own loader reads alpha from here, and without it would take the rank.
    settings = {
        f"base_model.model.{key}": getattr(peft_config, key) for key in ("r", "lora_alpha", "target_modules")
    }
    with _whole_folder(config.output / LORA) as weights:
        peft_config.save_pretrained(weights.parent)
        tensors = get_peft_model_state_dict(lora, save_embedding_layers=False)
        _write_weights(weights, tensors, config, {"lora_adapter_metadata": json.dumps(settings)})
    _write_manifest(config, _with_stage(config))


def _with_stage(config: RunConfig) -> Manifest:
    recipe: dict[str, Any] = config.recipe.model_dump(mode="json")
    recipe |= {"steps": config.steps, "size": config.size, "examples": len(config.examples.items)}
    if config.source.revision:
        recipe["revision"] = config.source.revision
    return config.manifest.model_copy(update={"training": config.manifest.training | {config.stage: recipe}})


def _write_manifest(config: RunConfig, manifest: Manifest) -> None:
    config.output_folder.write(manifest.model_dump(mode="json"))


def _write_weights(
    path: Path, weights: dict[str, Tensor], config: RunConfig, metadata: dict[str, str]
) -> None:
    dtype = DTYPES[config.running.save_dtype]
    tensors = {name: weight.to("cpu", dtype).contiguous() for name, weight in weights.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise HoifastError("the weights do not fit in fp16: run again with ", Option("save_dtype", "fp32"))
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(tensors, {"format": "pt", **metadata}))  # `save_file` ignores the umask


@contextmanager
def _whole_folder(weights: Path) -> Iterator[Path]:
    """Yields where to write `weights`. Its folder then moves into place, unless a killed run put it there."""
    folder = weights.parent
    with scratch_folder(folder.parent) as scratch:
        yield scratch / weights.name
        if not folder.exists():
            scratch.rename(folder)
        elif not (weights.is_file() and _same_tensors(weights, scratch / weights.name)):
            remedy = "run again with another ", Option("output"), " and the same work folder"
            raise HoifastError(f"{folder} holds other weights: ", *remedy)


def _same_tensors(*files: Path) -> bool:
    first, second = map(load_file, files)
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
