"""What a LoRA file changes in a U-Net and its text encoders. Every tensor is used, or the file is refused.

diffusers' own loader is not used: it drops DoRA's magnitudes, and reads neither LoHa nor LoKr for a U-Net.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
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
    (?: (?P<text_encoder_2> text_encoder_2\. | lora_te2_ | text_encoders\.clip_g\.transformer\. )
        (?:text_model[._])?
      | (?P<text_encoder> (?: text_encoder\. | lora_te1?_ | text_encoders\.clip_[lh]\.transformer\. )
                          (?:text_model[._])?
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
# ComfyUI's first text encoder has these too, and no picture depends on them: a head, and SD 2's last layer.
_UNREAD = re.compile(r"text_projection|encoder_layers_23_.+")
_ROLES = {"A": "down", "B": "up", "w_norm": "diff", "b_norm": "diff_b"}
_PEFT_ROLES = {"magnitude_vector": "dora_scale", "B": "up_bias"}
_KINDS = "use a LoRA, LoCon, DoRA, LoHa or LoKr"
_FAMILY = "use a LoRA that was made for this model's family"


@dataclass(frozen=True)
class Change:
    """What a LoRA does to one weight or bias."""

    lora: Lora
    layer: str
    factors: dict[str, Tensor]
    gain: float = 1.0  # α/rank, unless the file has its own `alpha`
    alpha: float | None = None
    rows: int | None = None  # of a table of tokens: its own, which those of textual inversions follow

    def __call__(self, weight: Tensor) -> Tensor:
        """From fp32 to fp32. `weight` stays as it is."""
        if self.rows is not None and self.rows < len(weight):
            return torch.cat([self(weight[: self.rows]), weight[self.rows :]])
        factors = {role: factor.float() for role, factor in self.factors.items()}
        changed = changed_weight(weight, factors, self.lora.scale, self.gain, self.alpha)
        if factors:
            cause = f"mixes {min(factors)} with another kind at {self.layer}"
            raise InputError(f"the LoRA {self.lora.path} {cause}; {_KINDS}")
        return changed

    def checked(self, weight: Tensor) -> Tensor:
        """For the first use, when a failure is the file's fault. Its errors name the file."""
        try:
            return self(weight)
        except InputError:
            raise
        except KeyError:
            cause = f"lacks a factor for {self.layer}"
            raise InputError(f"the LoRA {self.lora.path} {cause}; use a complete file") from None
        except (IndexError, RuntimeError, ValueError):
            raise _misfit(self.lora, self.layer) from None

    def to(self, device: torch.device | str) -> Self:
        """With its factors on `device`, and no longer mapped from a file that may be replaced."""
        return replace(
            self, factors={role: each.to(device, copy=True) for role, each in self.factors.items()}
        )


def merge_lora(lora: Lora, unet: nn.Module, *text_encoders: nn.Module) -> None:
    """The sums are made in fp32, and the files on disk stay as they are."""
    for network, name, change in read_changes(lora, unet, *text_encoders):
        parameter = network.get_parameter(name)
        parameter.data = change.checked(parameter.data.float()).to(parameter.dtype)


def read_changes(lora: Lora, unet: Any, *text_encoders: Any) -> Iterator[tuple[nn.Module, str, Change]]:
    """Each change, after its network and the name of its parameter there."""
    networks = dict(zip(("unet", "text_encoder", "text_encoder_2"), (unet, *text_encoders), strict=False))
    layers: dict[tuple[str, str], tuple[str, Any]] = {}  # spelt as by kohya, with _ for dots
    for part, network in networks.items():
        for name, module in network.named_modules():
            if isinstance(getattr(module, "weight", None), Tensor):
                spelling = original_name(unet, name) if network is unet else name.removeprefix("text_model.")
                layers |= {(part, each.replace(".", "_")): (name, module) for each in (name, spelling)}
    settings, seen = _peft_settings(lora), set()
    for (part, layer), factors in _factors_by_layer(lora).items():
        if (part, layer) not in layers:
            if part == "text_encoder" and _UNREAD.fullmatch(layer):
                continue
            raise InputError(f"the LoRA {lora.path} changes {part}.{layer}, which the model lacks; {_FAMILY}")
        network, (name, module) = networks[part], layers[part, layer]
        if module in seen:
            raise _twice(lora, name)
        seen.add(module)
        gain = _peft_gain(settings, part, name, len(factors["down"])) if "down" in factors else 1.0
        for role, share in ("diff_b", 1.0), ("up_bias", gain):
            if role in factors:
                if getattr(module, "bias", None) is None:
                    raise _misfit(lora, name)
                difference = {"diff": factors.pop(role).flatten()}
                yield network, f"{name}.bias", Change(lora, name, difference, share)
        if factors:
            alpha = factors.pop("alpha").item() if "alpha" in factors else None
            rows = network.config.vocab_size if name.endswith("token_embedding") else None
            yield network, f"{name}.weight", Change(lora, name, factors, gain, alpha, rows)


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
        layers[part, layer][role] = tensor.flatten() if match["peft"] else tensor
    return layers


def _misfit(lora: Lora, layer: str) -> InputError:
    return InputError(f"the LoRA {lora.path} has another shape than the model at {layer}; {_FAMILY}")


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
