"""Merges a LoRA file into a U-Net and its text encoders. Every tensor is used, or the file is refused.

diffusers' own loader is not used: it drops DoRA's magnitudes, and reads neither LoHa nor LoKr for a U-Net.
"""

import json
import math
import re
from collections import defaultdict
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from hoifast.errors import InputError
from hoifast.loading.embeddings import BUNDLED
from hoifast.loading.files import read_header, read_json
from hoifast.loading.lycoris import changed_weight
from hoifast.loading.original_names import original_name
from hoifast.loading.source import Lora

_KEY = re.compile(
    r"""
    (?:base_model\.model\.)?
    (?: (?P<text_encoder_2> text_encoder_2\. | lora_te2_ ) (?:text_model[._])?
      | (?P<text_encoder> (?:text_encoder\.|lora_te1?_) (?:text_model[._])?
                        | text_model\. | (?=encoder\.layers\.) )
      | unet\. | diffusion_model\. | lora_unet_ | lycoris_ | )
    (?P<layer>.+?)
    (?: \.(?P<plain> alpha | dora_scale | diff | diff_b | [wb]_norm | (?:hada|lokr)_[wt][12](?:_[ab])? )
      | \.lora_(?P<peft> magnitude_vector | B(?=(?:\.\w+)?\.bias$) ) (?:\.\w+)*
      | (?: \.lora_                    # kohya's lora_down, and peft's lora_A with or without an adapter name
          | \.lora\. | \.lora_linear_layer\. | _lora\.  # three generations of diffusers
        ) (?P<factor>down|mid|up|A|B) (?:\.\w+)? \.weight )
    """,
    re.VERBOSE,
)
_ROLES = {"A": "down", "B": "up", "w_norm": "diff", "b_norm": "diff_b"}
_PEFT_ROLES = {"magnitude_vector": "dora_scale", "B": "up_bias"}
_KINDS = "use a LoRA, LoCon, DoRA, LoHa or LoKr"
_FAMILY = "use a LoRA that was made for this model's family"


def merge_lora(lora: Lora, unet: nn.Module, *text_encoders: nn.Module) -> None:
    """The sums are made in fp32, and the files on disk stay as they are."""
    layers: dict[tuple[str, str], tuple[str, nn.Module]] = {}  # spelt as by kohya, with _ for dots
    for part, network in zip(
        ("unet", "text_encoder", "text_encoder_2"), (unet, *text_encoders), strict=False
    ):
        for name, module in network.named_modules():
            if isinstance(getattr(module, "weight", None), Tensor):
                spelling = original_name(unet, name) if network is unet else name.removeprefix("text_model.")
                layers |= {(part, each.replace(".", "_")): (name, module) for each in (name, spelling)}
    settings, merged = _peft_settings(lora), set()
    for (part, layer), factors in _factors_by_layer(lora).items():
        if (part, layer) not in layers:
            raise InputError(f"the LoRA {lora.path} changes {part}.{layer}, which the model lacks; {_FAMILY}")
        name, module = layers[part, layer]
        if module in merged:
            raise _twice(lora, name)
        merged.add(module)
        gain = _peft_gain(settings, part, name, len(factors["down"])) if "down" in factors else 1.0
        try:
            _merge_layer(module, factors, lora.scale, gain)
        except KeyError:
            raise InputError(f"the LoRA {lora.path} lacks a factor for {name}; use a complete file") from None
        except (AttributeError, IndexError, RuntimeError, ValueError):
            raise InputError(
                f"the LoRA {lora.path} has another shape than the model at {name}; {_FAMILY}"
            ) from None
        if factors:
            raise InputError(
                f"the LoRA {lora.path} mixes {min(factors)} with another kind at {name}; {_KINDS}"
            )


def _merge_layer(module: Any, factors: dict[str, Tensor], scale: float, gain: float) -> None:
    for role, share in ("diff_b", scale), ("up_bias", scale * gain):
        if role in factors:
            bias = module.bias.data
            module.bias.data = bias.float().add(factors.pop(role).view_as(bias), alpha=share).to(bias.dtype)
    if factors:
        weight = module.weight.data
        module.weight.data = changed_weight(weight.float(), factors, scale, gain).to(weight.dtype)


def _factors_by_layer(lora: Lora) -> dict[tuple[str, str], dict[str, Tensor]]:
    """{(network, layer): {role: tensor}}"""
    layers: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(lora.path).items():
        if key.startswith(BUNDLED):
            continue  # see embeddings.py
        if not (match := _KEY.fullmatch(key)):
            raise InputError(f"the LoRA {lora.path} holds {key}, which is of no known kind; {_KINDS}")
        part = next((name for name in ("text_encoder", "text_encoder_2") if match[name] is not None), "unet")
        layer = match["layer"].replace(".processor.", ".").replace(".", "_")
        if part == "unet":
            layer = re.sub(r"to_out$", "to_out_0", layer)
        else:
            layer = re.sub(r"to_(q|k|v|out)$", r"\1_proj", layer)
        role = match["plain"] or match["factor"] or _PEFT_ROLES[match["peft"]]
        role = _ROLES.get(role, role)
        if role in layers[part, layer]:
            raise _twice(lora, layer)
        if (
            not tensor.numel()
            or (role == "alpha" and tensor.numel() > 1)
            or not tensor.float().isfinite().all()
        ):
            raise InputError(f"the LoRA {lora.path} has invalid values in {key}; use an undamaged file")
        # peft's magnitudes are those of the rows, whatever their shape.
        layers[part, layer][role] = tensor.float().flatten() if match["peft"] else tensor.float()
    return layers


def _twice(lora: Lora, layer: str) -> InputError:
    return InputError(f"the LoRA {lora.path} changes {layer} twice; save one adapter a file")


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
