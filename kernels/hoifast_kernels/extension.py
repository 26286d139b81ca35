"""The CUDA extension. It is built only where the install finds nvcc."""

from importlib import import_module
from types import ModuleType

import torch


def load() -> ModuleType:
    return import_module("hoifast_kernels._cuda")


def obstacle(device: torch.device) -> str | None:
    """Why the extension cannot run on `device`, or None if it can."""
    try:
        module = load()
    except ModuleNotFoundError:
        return "the CUDA extension is not built: install hoifast again with nvcc on the PATH"
    except ImportError as error:
        return f"the CUDA extension does not load: {error}"
    if device.type != "cuda":
        return "the CUDA extension is built, but needs an NVIDIA GPU"
    with torch.cuda.device(device):
        cause = module.probe()
    return f"the CUDA extension cannot run here: {cause}" if cause else None
