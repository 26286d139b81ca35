"""Fast generation, repair and inpainting of pictures of people interacting with things."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hoifast.errors import DeadlineExceeded as DeadlineExceeded
    from hoifast.errors import HoifastError as HoifastError
    from hoifast.errors import InputError as InputError
    from hoifast.errors import NotFinite as NotFinite
    from hoifast.errors import OutOfMemory as OutOfMemory
    from hoifast.evaluation.methods import Method as Method
    from hoifast.imaging.png import read_history as read_history
    from hoifast.imaging.png import read_settings as read_settings
    from hoifast.loading.source import Lora as Lora
    from hoifast.loading.spec import ModelSpec as ModelSpec
    from hoifast.perception.instances import Detector as Detector
    from hoifast.perception.instances import Instance as Instance
    from hoifast.perception.scene import Scene as Scene
    from hoifast.pipeline import Pipeline as Pipeline
    from hoifast.presets import Guidance as Guidance
    from hoifast.repairing.interfaces import CannotJudge as CannotJudge
    from hoifast.repairing.interfaces import Critic as Critic
    from hoifast.repairing.interfaces import Painter as Painter
    from hoifast.repairing.interfaces import Verdict as Verdict
    from hoifast.repairing.loop import repair as repair
    from hoifast.repairing.pose_critic import PoseCritic as PoseCritic
    from hoifast.repairing.records import Region as Region
    from hoifast.request import InpaintRequest as InpaintRequest
    from hoifast.request import Request as Request
    from hoifast.result import Analysis as Analysis
    from hoifast.result import Result as Result
    from hoifast.rounds import Round as Round
    from hoifast.runtime.executor import Progress as Progress
    from hoifast.sampling.terms import Step as Step

__version__ = "0.3.0"

# Imported on first use, because torch takes seconds and `hoifast --help` should not.
_HOMES = {
    "Analysis": "result",
    "CannotJudge": "repairing.interfaces",
    "Critic": "repairing.interfaces",
    "DeadlineExceeded": "errors",
    "Detector": "perception.instances",
    "Guidance": "presets",
    "HoifastError": "errors",
    "InpaintRequest": "request",
    "InputError": "errors",
    "Instance": "perception.instances",
    "Lora": "loading.source",
    "Method": "evaluation.methods",
    "ModelSpec": "loading.spec",
    "NotFinite": "errors",
    "OutOfMemory": "errors",
    "Painter": "repairing.interfaces",
    "Pipeline": "pipeline",
    "PoseCritic": "repairing.pose_critic",
    "Progress": "runtime.executor",
    "Region": "repairing.records",
    "Request": "request",
    "Result": "result",
    "Round": "rounds",
    "Scene": "perception.scene",
    "Step": "sampling.terms",
    "Verdict": "repairing.interfaces",
    "read_history": "imaging.png",
    "read_settings": "imaging.png",
    "repair": "repairing.loop",
}
__all__ = list(_HOMES)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
