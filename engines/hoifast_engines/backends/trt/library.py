"""Picks the TensorRT package for a device, and turns its messages into exceptions."""

import logging
from collections import deque
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import torch

from hoifast_engines.errors import EngineError, Option

log = logging.getLogger(__name__)
T = TypeVar("T")

OLDEST = (10, 3)
INSTALL = "pip install 'hoifast[trt]' (or 'hoifast[trt-rtx]' for an RTX card)"


class Library:
    """Make it with `load`: TensorRT keeps the first logger that it is given for the life of the process."""

    def __init__(self, api: Any, *, rtx: bool) -> None:
        self.api, self.rtx = api, rtx
        self.title = f"{'TensorRT-RTX' if rtx else 'TensorRT'} {api.__version__}"
        errors = self.errors = deque[str](maxlen=2)

        class Logger(api.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(" ".join(message.split()))
                if int(severity) <= int(api.ILogger.INFO):
                    log.debug("%s", message)

        self.logger = Logger()

    def need(self, result: T | None, action: str) -> T:
        """TensorRT reports a failure by logging it and returning None or False."""
        if result is None or result is False:
            cause = "; ".join(self.errors) or "it gave no reason"
            self.errors.clear()
            raise EngineError(
                f"{self.title} could not {action} ({cause}). Free the GPU's memory, or use ",
                Option("engine", "triton"),
            )
        return result


@cache
def load(package: str) -> Library:
    try:
        api = import_module(package)
    except (ImportError, OSError) as error:
        raise EngineError(
            f"the trt engine cannot run: {package} does not import ({error}). {INSTALL}"
        ) from error
    rtx = package == "tensorrt_rtx"
    if not rtx and tuple(map(int, api.__version__.split(".")[:2])) < OLDEST:
        raise EngineError(f"the trt engine cannot run: TensorRT {api.__version__} is too old. {INSTALL}")
    return Library(api, rtx=rtx)


def for_device(device: torch.device) -> Library:
    """TensorRT if it is installed. TensorRT-RTX is documented and licensed for RTX cards only."""
    if device.type != "cuda" or torch.version.cuda is None:
        raise EngineError(
            f"the trt engine cannot run: it needs an NVIDIA GPU, and the device is {device.type}. "
            f"On a machine with one, {INSTALL}; here, use another ",
            Option("engine"),
        )
    if find_spec("tensorrt"):
        return load("tensorrt")
    if not find_spec("tensorrt_rtx"):
        raise EngineError(f"the trt engine cannot run: TensorRT is not installed. {INSTALL}")
    card = torch.cuda.get_device_name(device)
    if "RTX" not in card or torch.cuda.get_device_capability(device) < (8, 0):
        raise EngineError(
            "the trt engine cannot run: TensorRT-RTX needs an Ampere or newer RTX card, "
            f"and this is a {card}. pip install 'hoifast[trt]'"
        )
    return load("tensorrt_rtx")
