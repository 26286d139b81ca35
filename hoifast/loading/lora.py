"""Merges a LoRA into the weights of a U-Net and a text encoder: W ← W + scale · α/rank · up · down."""

import json
import math
import re
from collections import defaultdict
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hoifast.errors import InputError
from hoifast.loading.files import read_header, read_json
from hoifast.loading.source import Lora

_KEY = re.compile(
    r"""
    (?:base_model\.model\.)?
    (?: (?P<text> (?:text_encoder\.|lora_te1?_) (?:text_model[._])? | text_model\. | (?=encoder\.layers\.) )
      | unet\. | lora_unet_ | )
    (?P<layer>.+?)
    (?: \.(?P<alpha>alpha)
      | (?: \.lora_                    # kohya's lora_down, and peft's lora_A with or without an adapter name
          | \.lora\. | \.lora_linear_layer\. | _lora\.  # three generations of diffusers
        ) (?P<factor>down|mid|up|A|B) (?:\.\w+)? \.weight )
    """,
    re.VERBOSE,
)
_ROLES = {"A": "down", "B": "up"}
_OTHER_METHODS = {"DoRA": ("dora_scale", "magnitude_vector"), "LoHa": ("hada_w1",), "LoKr": ("lokr_w1",)}
_REMEDY = "use a LoRA that was made for this model's family"


def merge_lora(lora: Lora, unet: nn.Module, text_encoder: nn.Module) -> None:
    """Every tensor of the file is used, or the file is refused."""
    # kohya spells dots as underscores, so layers are looked up in that spelling.
    layers = {
        (part, name.replace(".", "_")): (name, module)
        for part, network in {"unet": unet, "text_encoder": text_encoder}.items()
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
    }
    settings = _peft_settings(lora)
    for (part, layer), factors in _factors_by_layer(lora).items():
        if (part, layer) not in layers:
            raise InputError(
                f"the LoRA {lora.path} changes {layer}, which the model's {part} lacks; {_REMEDY}"
            )
        name, module = layers[part, layer]
        if "up" not in factors or "down" not in factors:
            raise InputError(f"the LoRA {lora.path} lacks a factor for {name}; use a complete file")
        update = _product(factors, module.weight.shape)
        if update is None:
            raise InputError(f"the LoRA {lora.path} has another shape than the model at {name}; {_REMEDY}")

        rank = len(factors["down"])
        gain = (
            factors["alpha"].item() / rank if "alpha" in factors else _peft_gain(settings, part, name, rank)
        )
        module.weight.data = torch.add(module.weight.data, update, alpha=lora.scale * gain)


def _factors_by_layer(lora: Lora) -> dict[tuple[str, str], dict[str, Tensor]]:
    """{(network, layer): {"down", "up", and perhaps "mid" and "alpha"}}"""
    header = read_header(lora.path)
    for method, fragments in _OTHER_METHODS.items():
        if header.mentions(*fragments):
            raise InputError(f"{lora.path} is a {method}; use a plain LoRA or LoCon")

    layers: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(lora.path).items():
        if not (match := _KEY.fullmatch(key)):
            raise InputError(f"the LoRA {lora.path} holds {key}, which is no LoRA factor; {_REMEDY}")
        layer = match["layer"].replace(".processor.", ".").replace(".", "_")
        if match["text"] is None:
            part, layer = "unet", re.sub(r"to_out$", "to_out_0", layer)
        else:
            part, layer = "text_encoder", re.sub(r"to_(q|k|v|out)$", r"\1_proj", layer)
        role = match["alpha"] or _ROLES.get(match["factor"], match["factor"])
        if role in layers[part, layer]:
            raise InputError(f"the LoRA {lora.path} changes {layer} twice; save one adapter a file")
        if (
            not tensor.numel()
            or (role == "alpha" and tensor.numel() > 1)
            or not tensor.float().isfinite().all()
        ):
            raise InputError(f"the LoRA {lora.path} has invalid values in {key}; use an undamaged file")
        layers[part, layer][role] = tensor.float()
    return layers


def _product(factors: dict[str, Tensor], shape: torch.Size) -> Tensor | None:
    """up [out, r] · down [r, in, k, k] in the layer's shape, or None if the factors are not of that layer."""
    try:
        up, down = factors["up"].flatten(1), factors["down"]
        if "mid" in factors:  # Tucker form: down is 1×1 too, and the kernel is in mid [r, r, k, k]
            down = torch.einsum("rshw,si->rihw", factors["mid"], down.flatten(1))
        # A linear layer and a 1×1 convolution are interchangeable, and trainers do interchange them.
        update = (up @ down.flatten(1)).view(shape)
    except (RuntimeError, IndexError):
        return None
    return update if (len(up), down.shape[1]) == shape[:2] else None


def _peft_settings(lora: Lora) -> dict[str, Any]:
    """peft's `LoraConfig`, which diffusers keeps in the file's metadata and peft in a file beside it."""
    if lora.files[1:]:
        return read_json(lora.files[1])
    try:
        return {**json.loads(read_header(lora.path).metadata.get("lora_adapter_metadata", "{}"))}
    except (ValueError, TypeError):
        raise InputError(f"the LoRA {lora.path} has damaged metadata; use an undamaged file") from None


def _peft_gain(settings: dict[str, Any], part: str, layer: str, rank: int) -> float:
    """α/rank, or α/√rank for a rank-stabilised LoRA. A file that states no α has α = rank."""

    def setting(name: str) -> Any:
        return settings.get(f"{part}.{name}", settings.get(name))

    patterns = (setting("alpha_pattern") or {}).items()
    name = f"text_model.{layer}" if part == "text_encoder" else layer  # patterns match its end
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha = next(alphas, setting("lora_alpha"))
    return 1.0 if alpha is None else alpha / (math.sqrt(rank) if setting("use_rslora") else rank)
