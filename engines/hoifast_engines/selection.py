"""Turns the names that a user gives into a device, a precision and a proven engine."""

from collections.abc import Callable

import torch

from .backends import Backend, TorchBackend, TritonBackend, triton_obstacle
from .engine import Engine, Networks
from .errors import EngineError
from .proof import prove

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(name: str | torch.device) -> torch.device:
    """Raises ValueError for a device that this machine does not have."""
    present = ["cpu", *["mps"] * torch.backends.mps.is_available()]
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    name = str(name)
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{torch.cuda.current_device()}"
    elif name == "auto":
        name = present[-1]
    if name not in present:
        raise ValueError(f"there is no device {name!r} here: use one of {', '.join(present)}")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.float32 if device.type == "cpu" else torch.float16
    return DTYPES[name]


def choose_backend(name: str, device: torch.device) -> Backend:
    """Quick, so that an engine that cannot run is refused before any model loads."""
    if name == "triton" or (name == "auto" and triton_obstacle(device) is None):
        return TritonBackend(device)
    return TorchBackend()


def prepare(networks: Networks, backend: Backend, *, named: bool, warn: Callable[[str], None]) -> Engine:
    """An engine that was `named` works or fails. One that `auto` picked gives way to `torch`, and says so."""
    reference = Engine(networks, TorchBackend())
    if backend.name == reference.name:
        return reference
    engine = Engine(networks, backend)
    try:
        prove(engine, reference)
    except EngineError as error:
        if named:
            raise
        warn(f"using the torch engine, because {error}")
        return reference
    return engine
