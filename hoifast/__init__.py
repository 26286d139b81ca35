"""Fast generation, repair and inpainting of pictures of people interacting with things."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batching import Progress as Progress
    from .errors import DeadlineExceeded as DeadlineExceeded
    from .errors import HoifastError as HoifastError
    from .errors import InputError as InputError
    from .loading.source import Lora as Lora
    from .perception.instances import Detector as Detector
    from .perception.instances import Instance as Instance
    from .perception.scene import Scene as Scene
    from .pipeline import Pipeline as Pipeline
    from .png import read_settings as read_settings
    from .presets import Guidance as Guidance
    from .request import InpaintRequest as InpaintRequest
    from .request import Request as Request
    from .result import Result as Result
    from .result import Round as Round

__version__ = "0.2.0"

# Imported on first use, because torch takes seconds and `hoifast --help` should not.
_HOMES = {
    "DeadlineExceeded": "errors",
    "Detector": "perception.instances",
    "Guidance": "presets",
    "HoifastError": "errors",
    "InpaintRequest": "request",
    "InputError": "errors",
    "Instance": "perception.instances",
    "Lora": "loading.source",
    "Pipeline": "pipeline",
    "Progress": "batching",
    "Request": "request",
    "Result": "result",
    "Round": "result",
    "Scene": "perception.scene",
    "read_settings": "png",
}
__all__ = list(_HOMES)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
