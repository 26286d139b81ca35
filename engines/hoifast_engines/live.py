"""Modules that a program has loaded and may have changed.

Lowering reads their weights and configs alone, so any other state would be lost without a sign.
"""

import copy
import hashlib
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hoifast_engines.digests import Weights, digest_of
from hoifast_engines.errors import UnsupportedArchitecture
from hoifast_engines.networks import unet, vae
from hoifast_engines.networks.lowering import require

_SUPPORTED = {"UNet2DConditionModel": unet.SUPPORTED, "AutoencoderKL": vae.SUPPORTED}
_PLAIN_PROCESSORS = "AttnProcessor", "AttnProcessor2_0"


def without_spent_loras(network: Any) -> Any:
    """A view of it that shares its weights, and lacks the peft layers that are fused or switched off."""
    spent = {
        id(layer): layer.get_base_layer()
        for layer in network.modules()
        if _is_lora(layer) and layer.merged != layer.disable_adapters
    }
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    return copy.deepcopy(network, shared | spent) if spent else network


def obstacle(network: Any) -> str | None:
    """What a U-Net or a VAE has that lowering would lose, if anything."""
    if (kind := type(network).__name__) not in _SUPPORTED:
        return f"the class {kind}"
    try:
        require(kind, network.config, _SUPPORTED[kind])
    except UnsupportedArchitecture:
        return "an unusual architecture"
    if getattr(network, "use_tiling", False):
        return "tiling"
    return next(filter(None, map(_state_of, network.modules())), None)


def _state_of(layer: Any) -> str | None:
    processor = type(getattr(layer, "processor", None)).__name__
    if _is_lora(layer):
        return "an unfused LoRA"
    if all(getattr(layer, name, None) for name in ("s1", "s2", "b1", "b2")):
        return "FreeU"
    if hasattr(layer, "processor") and processor not in _PLAIN_PROCESSORS:
        return f"the attention processor {processor}"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "hooks"
    if not type(layer).__module__.startswith(("torch.nn.modules.", "diffusers.models.")):
        return f"a layer of the class {type(layer).__name__}"
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        return f"{layer.padding_mode} padding"
    if any(type(weight) is not nn.Parameter for weight in layer.parameters(recurse=False)):
        return "quantised weights"
    return None


def _is_lora(layer: nn.Module) -> bool:
    return hasattr(layer, "get_base_layer")


class LiveWeights(Weights):
    """Known by their content, so that an engine that was built for them is found again."""

    def __init__(self, label: str, *networks: Any) -> None:
        super().__init__(label)
        self._networks = networks

    @cached_property
    def digest(self) -> str:
        content = hashlib.sha256()
        for tensor in (tensor for network in self._networks for tensor in network.parameters()):
            content.update(tensor.detach().flatten().view(torch.uint8).cpu().numpy().data)
        public = ({k: v for k, v in network.config.items() if k[0] != "_"} for network in self._networks)
        configs = [repr(sorted(config.items())) for config in public]
        return digest_of([content.hexdigest(), configs])
