"""diffusers' and transformers' `from_pretrained`, made quiet and strict: no weight is ever made up."""

import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import logging as diffusers_logging
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from hoifast.errors import InputError, Option
from hoifast.loading.files import read_header
from hoifast.loading.source import Part
from hoifast_engines.errors import one_line

_shared_settings = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Hides both libraries' bars and warnings, and restores the process-wide settings that they change."""
    libraries = diffusers_logging, transformers_logging
    with _shared_settings, warnings.catch_warnings(action="ignore"):
        levels, dtype = [library.get_verbosity() for library in libraries], torch.get_default_dtype()
        bars = diffusers_logging.is_progress_bar_enabled()
        hook = transformers_logging.set_tqdm_hook(
            lambda _, args, kwargs: transformers_logging.EmptyTqdm(*args, **kwargs)
        )
        diffusers_logging.disable_progress_bar()
        for library in libraries:
            library.set_verbosity_error()
        try:
            yield
        finally:
            for library, level in zip(libraries, levels, strict=True):
                library.set_verbosity(level)
            transformers_logging.set_tqdm_hook(hook)
            torch.set_default_dtype(dtype)
            if bars:
                diffusers_logging.enable_progress_bar()


def load_pretrained(
    kind: Any, place: str | Path | None, dtype: torch.dtype = torch.float32, **options: Any
) -> Any:
    """Reads safetensors alone and runs no code of the model's. A missing weight raises `ValueError`."""
    if is_diffusers := kind.__module__.startswith("diffusers.models."):
        # Only where diffusers insists, since meanwhile it puts every thread's new modules on the meta device.
        options.setdefault("low_cpu_mem_usage", kind._keep_in_fp32_modules is not None)
    else:
        options["trust_remote_code"] = False
    with quietly():
        network, report = kind.from_pretrained(
            place, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    # CLIP's files hold layers and heads that go unused.
    check_report(report["missing_keys"], report["unexpected_keys"] if is_diffusers else ())
    for key, found, expected in report["mismatched_keys"]:
        raise ValueError(f"it has {key} of shape {list(found)}, not {list(expected)}")
    return network


def check_report(missing: Any, unexpected: Any) -> None:
    if missing:
        raise ValueError(f"it lacks the weight {min(missing)}")
    if unexpected:
        raise ValueError(f"it has the unexpected weight {min(unexpected)}")


def count_parameters(part: Part) -> int:
    """Before it is loaded. A single file counts all of its networks."""
    return sum(math.prod(shape) for file in part.weights for shape in read_header(file).shapes.values())


def stored_dtype(part: Part) -> torch.dtype | None:
    """That of most of its tensors, if it is fp16 or fp32."""
    with safe_open(part.weights[-1], "numpy") as file:
        names = [file.get_slice(key).get_dtype() for key in file.keys()]  # noqa: SIM118
    return {"F16": torch.float16, "F32": torch.float32}.get(max(set(names), key=names.count, default=""))


def load_part(
    kind: Any, part: Part, dtype: torch.dtype = torch.float32, weights: Mapping[str, Any] | None = None
) -> Any:
    """One network of a checkpoint, frozen. A transformers network may be given its `weights`."""
    folder, options = part.config.parent, dict[str, Any](variant=part.variant)
    with must_fit(part):
        if issubclass(kind, PreTrainedModel):
            config = kind.config_class.from_json_file(part.config)
            # The config's own choice of attention could name a kernel to download and run.
            options |= {"config": config, "state_dict": weights, "attn_implementation": "sdpa"}
            options["ignore_mismatched_sizes"] = True  # so that the report names them
        else:  # lowering frees it layer by layer. A mapped file loads faster, but stays whole to the end
            options["disable_mmap"] = dtype == stored_dtype(part) == torch.float32
        network = load_pretrained(kind, folder if weights is None else None, dtype, **options)
    return network.requires_grad_(False)


@contextmanager
def must_fit(part: Part) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # whatever a constructor or a converter makes of what it does not expect
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise InputError(
            f"{part.weights[0]} does not fit {part.config}: {cause}; "
            "use a complete checkpoint with its own configs (",
            Option("model_config"),
            " for a single file)",
        ) from error
