"""What is asked of every contender, at full size and at the small size that suits a CPU."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from hoifast_engines.selection import DTYPES, FULL_SIZE, choose_dtype
from tests.support.compare import DEVICE

ON_GPU = DEVICE.type == "cuda"
HALF = torch.float16 if ON_GPU else torch.float32  # hoifast's default precision on the device
PROMPT = "a photo of a person riding a horse"
_takes = count()

ENGINES = "triton", "trt", "openvino", "onnx", "torch"
INTERFACES = "http", "cli"
APPROXIMATE = "{}, default (an approximation)"  # an engine with cheap guidance
# The baselines on diffusers, strongest first. `tuned` ones evaluate the U-Net no more often than hoifast.
TUNED = "tuned-openvino", "tuned-compiled", "tuned-eager"
RELEASED = "released-openvino", "released-compiled", "released"
CASES = *ENGINES, *INTERFACES, *TUNED, *RELEASED, "null-text"


def default_cases(full):
    if ON_GPU:
        return "triton", "trt", *INTERFACES, "tuned-compiled", "released-compiled", "released", "null-text"
    if full:  # each of the others would take minutes a step to compile or to run
        return "openvino", "tuned-openvino", "released-openvino"
    return "torch", "openvino", *INTERFACES, *TUNED[:2], "released-compiled", "released", "null-text"


def default_precision(full):
    """hoifast's own."""
    chosen = choose_dtype("auto", DEVICE, parameters=FULL_SIZE * full)
    return next(name for name, dtype in DTYPES.items() if dtype == chosen)


@dataclass(frozen=True)
class Workload:
    full: bool
    checkpoint: Path
    detector: Path
    pose_model: Path | None  # None: there is none to run, so its time is not counted
    cases: tuple[str, ...]
    precision: str  # such as "fp32"
    steps: int
    repeats: int  # of a whole job
    size: int  # an image's side

    @property
    def has_targets(self):
        return self.full and self.size == 512

    @property
    def dtype(self):
        return DTYPES[self.precision]

    @property
    def engine(self):
        """The first that was chosen. It serves the interfaces, and the jobs that time only one."""
        return next((case for case in self.cases if case in ENGINES), "torch")

    def beside(self, name):
        """Where another model of this size is kept."""
        return self.checkpoint.with_name(f"{self.checkpoint.name}-{name}")


def new_prompts(number=1):
    """No prompt comes twice, so a cache never spares a contender the text encoder."""
    return [f"{PROMPT} {next(_takes)}" for _ in range(number)]
