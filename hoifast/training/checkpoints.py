"""A run's checkpoint: one safetensors file, so that it appears whole and holds no code.

The tensors are `weight/NAME` for each weight that learns, and AdamW's `exp_avg/NAME`, `exp_avg_sq/NAME` and
`step/NAME`. The metadata's `hoifast_training` is a `Record`. Only the functions that need torch import it.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from hoifast.errors import InputError, check_version
from hoifast.loading.files import read_header
from hoifast_engines.storage import atomic_write

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

NAME = "checkpoint.safetensors"
VERSION = 1
_KEY = "hoifast_training"
_AFRESH = "start afresh with another --work"


class Record(BaseModel):
    version: int = VERSION
    step: NonNegativeInt  # updates done
    identity: dict[str, Any]
    scaler: dict[str, Any] | None = None  # fp16's loss scale


def read_record(path: Path) -> Record:
    metadata = read_header(path).metadata
    try:
        stored = json.loads(metadata[_KEY])
        check_version(stored["version"], VERSION, f"the checkpoint {path}")
        return Record.model_validate(stored)
    except (KeyError, TypeError, json.JSONDecodeError, ValidationError):
        raise InputError(f"{path} is not a checkpoint of `hoifast train`: {_AFRESH}") from None


def check_resumable(path: Path, identity: dict[str, Any], steps: int) -> None:
    record = read_record(path)
    digests = {"data": "other data", "model": "another model", "controlnet": "another ControlNet"}
    # Settings come first, because some of them change the data. `steps` follows `schedule`.
    for name in sorted(record.identity, key=lambda name: (name in digests, name == "steps")):
        if (then := record.identity[name]) != (now := identity.get(name)):
            other = digests.get(name) or f"{name.replace('_', '-')} {then}, not {now}"
            raise InputError(f"{path} is of a run with {other}: repeat that run's options, or {_AFRESH}")
    if record.step > steps:
        raise InputError(f"{path} is at step {record.step}, past {steps}: raise --steps, or {_AFRESH}")


def save(path: Path, record: Record, weights: dict[str, nn.Parameter], optimizer: Optimizer) -> None:
    from safetensors.torch import save_file

    tensors = {
        f"{kind}/{name}": tensor.detach().cpu().contiguous()
        for name, weight in weights.items()
        for kind, tensor in {"weight": weight, **optimizer.state[weight]}.items()
    }
    with atomic_write(path) as scratch:
        save_file(tensors, scratch, {_KEY: record.model_dump_json()})


def restore(path: Path, weights: dict[str, nn.Parameter], optimizer: Optimizer) -> Record:
    import torch
    from safetensors.torch import load_file

    record, tensors = read_record(path), load_file(path)
    for name, weight in weights.items():
        if f"weight/{name}" not in tensors or tensors[f"weight/{name}"].shape != weight.shape:
            raise InputError(f"{path} has no {name} of shape {list(weight.shape)}: {_AFRESH}")
        weight.detach().copy_(tensors[f"weight/{name}"])
        # The fused optimiser walks memory, so the moments must be laid out as their weight is.
        optimizer.state[weight] = {
            kind: torch.empty_like(weight).copy_(tensors[f"{kind}/{name}"])
            for kind in ("exp_avg", "exp_avg_sq")
        } | {"step": tensors[f"step/{name}"].to(weight.device, copy=True)}
    return record
