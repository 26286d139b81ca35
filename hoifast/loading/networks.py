"""Builds a network around weights that were read from disk, with no random values on the way.

`from_pretrained` is not used: it invents weights that a file lacks, and it can be kept quiet only by
changing settings that the whole process shares.
"""

import inspect
import re
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from hoifast.errors import InputError
from hoifast.loading.files import read_json
from hoifast.loading.source import Part
from hoifast_engines.errors import one_line

Weights = dict[str, Tensor]

# The published checkpoints were saved before diffusers and transformers renamed these.
_RENAMED = {
    r"^text_model\.": "",
    r"^vision_model\.vision_model\.": "vision_model.",
    r"(?<=attentions\.0\.)query\.": "to_q.",
    r"(?<=attentions\.0\.)key\.": "to_k.",
    r"(?<=attentions\.0\.)value\.": "to_v.",
    r"(?<=attentions\.0\.)proj_attn\.": "to_out.0.",
}


def read_weights(part: Part) -> Weights:
    """The tensors map their files copy-on-write: nothing is read until it is used, or ever written back."""
    return {key: tensor for file in part.weights for key, tensor in load_file(file).items()}


def skeleton(kind: Any, part: Part, **overrides: Any) -> Any:
    """The network of a diffusers or transformers class that the part's config describes, without storage."""
    config = read_json(part.config) | overrides
    try:
        with torch.device("meta"):
            return _construct(kind, config)
    except Exception as error:  # whatever a constructor makes of a value that it does not expect
        cause = one_line(error)
        raise InputError(f"{part.config} describes no {kind.__name__} ({cause}); restore the file") from error


def fill(
    network: nn.Module,
    weights: Weights,
    part: Part,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> None:
    """Gives a skeleton its weights, copying only those that have another type or device."""
    # diffusers' key converters give None for some weights that a file lacks.
    weights = {_current_name(key): tensor for key, tensor in weights.items() if tensor is not None}
    expected = network.state_dict()
    faults = [f"lacks {key}" for key in expected if key not in weights]
    faults += [
        f"has {key} of shape {list(weights[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in weights and weights[key].shape != tensor.shape
    ]
    if not isinstance(network, PreTrainedModel):  # CLIP's files hold layers and heads that SD leaves unused
        faults += [f"has the unexpected {key}" for key in weights if key not in expected]
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise InputError(
            f"{part.weights[0]} does not fit {part.config}: it {faults[0]}{more}; "
            "use a complete checkpoint with its own configs (--model-config for a single file)"
        )

    network.load_state_dict({key: weights[key].to(device, dtype) for key in expected}, assign=True)
    for name, buffer in network.named_buffers():
        if name.endswith(".position_ids"):  # CLIP's [1, L] count, which files need not hold
            owner = network.get_submodule(name.removesuffix(".position_ids"))
            owner.position_ids = torch.arange(buffer.shape[1], device=device)[None]
    network.eval().requires_grad_(False)


def _construct(kind: Any, values: dict[str, Any]) -> nn.Module:
    if issubclass(kind, PreTrainedModel):
        config = kind.config_class.from_dict(values)
        config._attn_implementation = "sdpa"  # the file's own choice could name a kernel to download and run
        return kind(config)
    known = inspect.signature(kind.__init__).parameters  # diffusers ignores the rest too, with a warning
    return kind(**{name: value for name, value in values.items() if name in known})


def _current_name(key: str) -> str:
    for old, new in _RENAMED.items():
        key = re.sub(old, new, key)
    return key
