"""The operations as sets, so that networks and the denoising loop are written once for every engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from hoifast_kernels import (
    add_linear,
    attention,
    attention_masks,
    convolution,
    degrade,
    extension,
    geglu,
    group_norm,
    guided_update,
    interleave,
    layer_norm,
    object_mask,
    token_attention,
)

_MODULES = (
    convolution,
    group_norm,
    layer_norm,
    attention,
    geglu,
    add_linear,
    interleave,
    attention_masks,
    degrade,
    guided_update,
    token_attention,
    object_mask,
)


@dataclass(frozen=True)
class Operations:
    """Each field is the `reference` or the `fused` function of the module with its name."""

    convolution: Callable[..., Tensor]
    group_norm: Callable[..., Tensor]
    layer_norm: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    geglu: Callable[..., Tensor]
    add_linear: Callable[..., Tensor]
    interleave: Callable[..., Tensor]
    attention_masks: Callable[..., Tensor]
    degrade: Callable[..., Tensor]
    guided_update: Callable[..., tuple[Tensor, Tensor, Tensor]]
    token_attention: Callable[..., Tensor]
    object_mask: Callable[..., Tensor]


def _name(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2]


def _gather(kind: str) -> Operations:
    return Operations(**{_name(module): getattr(module, kind) for module in _MODULES})


TUNABLE = {_name(module): module for module in _MODULES if hasattr(module, "candidates")}
REFERENCE = _gather("reference")


def fused(device: torch.device) -> Operations:
    """The kernels that can run on `device`. Off a GPU that means Triton's interpreter, and no cuDNN."""
    operations = _gather("fused")
    if extension.obstacle(device):
        operations = replace(operations, attention_masks=attention_masks.reference)
    if device.type != "cuda":
        operations = replace(operations, convolution=convolution.reference)
    return operations
