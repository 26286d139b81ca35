"""Writes a stage's result into the adapter folder. Each network's folder appears whole or not at all."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diffusers import ControlNetModel
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save
from torch import Tensor

from hoifast.errors import HoifastError
from hoifast.loading.adapter import CONTROLNET, LORA, MANIFEST, Manifest
from hoifast.training.plan import Plan
from hoifast_engines.selection import DTYPES
from hoifast_engines.storage import atomic_write

SCRATCH = ".hoifast-part-"


def export_controlnet(plan: Plan, controlnet: ControlNetModel) -> None:
    with _whole_folder(plan.output / CONTROLNET) as weights:
        controlnet.save_config(weights.parent)
        _write_weights(weights, controlnet.state_dict(), plan, {})
        _write_manifest(plan.output, _with_stage(plan))  # first: a run killed in between can still finish


def export_lora(plan: Plan, lora: PeftModel) -> None:
    assert plan.controlnet
    if not (plan.output / CONTROLNET).exists():
        _write_manifest(plan.output, plan.manifest)
        with _whole_folder(plan.output / CONTROLNET) as weights:
            for file in plan.controlnet.config, *plan.controlnet.weights:
                shutil.copyfile(file, weights.with_name(file.name))
    config = lora.active_peft_config
    # diffusers' own loader reads alpha from here, and without it would take the rank.
    settings = {
        f"base_model.model.{key}": getattr(config, key) for key in ("r", "lora_alpha", "target_modules")
    }
    with _whole_folder(plan.output / LORA) as weights:
        config.save_pretrained(weights.parent)
        tensors = get_peft_model_state_dict(lora, save_embedding_layers=False)
        _write_weights(weights, tensors, plan, {"lora_adapter_metadata": json.dumps(settings)})
    _write_manifest(plan.output, _with_stage(plan))


def _with_stage(plan: Plan) -> Manifest:
    record: dict[str, Any] = plan.recipe.model_dump(mode="json")
    record |= {"steps": plan.steps, "size": plan.size, "examples": len(plan.examples.items)}
    return plan.manifest.model_copy(update={"training": plan.manifest.training | {plan.stage: record}})


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    with atomic_write(folder / MANIFEST) as scratch:
        scratch.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def _write_weights(path: Path, weights: dict[str, Tensor], plan: Plan, metadata: dict[str, str]) -> None:
    dtype = DTYPES[plan.running.save_dtype]
    tensors = {name: weight.to("cpu", dtype).contiguous() for name, weight in weights.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise HoifastError("the weights do not fit in fp16: run again with --save-dtype fp32")
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(tensors, {"format": "pt", **metadata}))  # `save_file` ignores the umask


@contextmanager
def _whole_folder(weights: Path) -> Iterator[Path]:
    """Yields where to write `weights`. Its folder then moves into place."""
    folder = weights.parent
    if folder.exists():
        raise HoifastError(f"{folder} appeared during training: run again with another -o and this --work")
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder.parent) as parent:
        scratch = Path(parent) / folder.name
        scratch.mkdir()
        yield scratch / weights.name
        scratch.rename(folder)
