"""A run's checkpoint: one safetensors file, so that it appears whole and holds no code.

The tensors are `weight/NAME` for each trainable parameter, and AdamW's `exp_avg/NAME`, `exp_avg_sq/NAME` and
`step/NAME`. The metadata's `hoifast_training` is a `RunState`. Only the functions that need torch import it.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from hoifast.errors import InputError, Message, Option, check_version
from hoifast.loading.files import read_header
from hoifast.run_folder import scratch_folder
from hoifast_engines.storage import atomic_write

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

NAME = "checkpoint.safetensors"
VERSION = 1
_KEY = "hoifast_training"
_AFRESH = Message("start afresh with another ", Option("work"))


class RunState(BaseModel):
    version: int = VERSION
    step: NonNegativeInt  # updates done
    identity: dict[str, Any]  # what a resumed run must repeat
    revision: str | None = None  # the commit of a base model from the hub
    scaler: dict[str, Any] | None = None  # fp16's loss scale
    checksum: int | None = None  # of the step and the tensors; release 0.2.0 wrote none


def read_state(path: Path) -> RunState:
    metadata = read_header(path).metadata
    try:
        stored = json.loads(metadata[_KEY])
        check_version(stored["version"], VERSION, f"the checkpoint {path}")
        return RunState.model_validate(stored)
    except (KeyError, TypeError, json.JSONDecodeError, RecursionError, ValidationError):
        raise InputError(f"{path} is not a checkpoint of `hoifast train`: ", _AFRESH, field="work") from None


def save(path: Path, state: RunState, weights: dict[str, nn.Parameter], optimizer: Optimizer) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors = {
        f"{kind}/{name}": tensor.detach().cpu().contiguous()
        for name, weight in weights.items()
        for kind, tensor in {"weight": weight, **optimizer.state[weight]}.items()
    }
    state = state.model_copy(update={"checksum": _checksum(state.step, tensors)})
    # safetensors makes a temporary file of its own beside its target, which a kill would leave behind.
    with atomic_write(path) as scratch, scratch_folder(path.parent) as folder:
        try:
            save_file(tensors, folder / NAME, {_KEY: state.model_dump_json()})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / NAME).replace(scratch)


def restore(path: Path, weights: dict[str, nn.Parameter], optimizer: Optimizer) -> RunState:
    import torch
    from safetensors.torch import load_file

    state, tensors = read_state(path), load_file(path)
    if state.checksum not in (None, _checksum(state.step, tensors)):
        raise InputError(f"{path} is damaged: restore it from a copy, or ", _AFRESH, field="work")
    for name, weight in weights.items():
        if f"weight/{name}" not in tensors or tensors[f"weight/{name}"].shape != weight.shape:
            raise InputError(f"{path} has no {name} of shape {list(weight.shape)}: ", _AFRESH, field="work")
        weight.detach().copy_(tensors[f"weight/{name}"])
        # The fused optimiser walks memory, so the moments must be laid out as their weight is.
        optimizer.state[weight] = {
            kind: torch.empty_like(weight).copy_(tensors[f"{kind}/{name}"])
            for kind in ("exp_avg", "exp_avg_sq")
        } | {"step": tensors[f"step/{name}"].to(weight.device, copy=True)}
    return state


def _checksum(step: int, tensors: dict[str, Tensor]) -> int:
    import torch

    checksum = zlib.crc32(str(step).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
