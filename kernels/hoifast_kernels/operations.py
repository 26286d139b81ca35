"""The operations as sets, so that networks and the denoising loop are written once for every engine."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from importlib import import_module

import torch
from torch import Tensor

from hoifast_kernels import extension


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


MODULES = {each.name: import_module(f"hoifast_kernels.{each.name}") for each in fields(Operations)}
TUNABLE = {name: module for name, module in MODULES.items() if hasattr(module, "candidates")}
REFERENCE = Operations(**{name: module.reference for name, module in MODULES.items()})


def fused(device: torch.device) -> Operations:
    """The kernels that can run on `device`. Off a GPU that means Triton's interpreter, and no cuDNN."""
    operations = Operations(**{name: module.fused for name, module in MODULES.items()})
    if extension.obstacle(device):
        operations = replace(operations, attention_masks=REFERENCE.attention_masks)
    if device.type != "cuda":
        operations = replace(operations, convolution=REFERENCE.convolution)
    return operations
