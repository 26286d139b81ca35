"""What a program may give beside a request. No stored settings can hold these."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from hoifast.errors import InputError, Option
from hoifast.sampling.terms import Guide


class TensorOptions(TypedDict, total=False):
    """Each embedding is one prompt's, with or without a leading batch axis."""

    prompt_embeds: Tensor | None  # used in place of the prompt, which still names the object to look for
    negative_prompt_embeds: Tensor | None
    pooled_prompt_embeds: Tensor | None
    negative_pooled_prompt_embeds: Tensor | None
    generator: torch.Generator | None  # gives the draft's or the inpainting's noise, in place of the seed
    guide: Guide | None  # adds a term of your own to each guided round


TENSOR_OPTIONS = tuple(TensorOptions.__annotations__)
NO_TENSORS: TensorOptions = {}
_KINDS: dict[str, Any] = {"generator": (torch.Generator, "torch.Generator"), "guide": (Callable, "function")}


def tensors_in(options: Mapping[str, Any]) -> TensorOptions:
    """Those that were given, checked. Each embedding is a copy, with a batch axis of 1."""
    given = {name: options[name] for name in TENSOR_OPTIONS if options.get(name) is not None}
    for name, value in given.items():
        kind, called = _KINDS.get(name, (Tensor, "torch.Tensor"))
        if not isinstance(value, kind):
            raise InputError(Option(name), f" should be a {called}, not {type(value).__name__}")
        if isinstance(value, Tensor):
            axes = 1 if "pooled" in name else 2
            if value.ndim < axes or value.shape[:-axes] not in ((), (1,)) or not value.numel():
                raise InputError(Option(name), f" should be of one prompt, not of shape {list(value.shape)}")
            given[name] = value.detach().reshape(1, *value.shape[-axes:]).to("cpu", copy=True)
    return cast(TensorOptions, given)
