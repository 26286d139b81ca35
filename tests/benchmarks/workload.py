"""What is asked of every contender, at full size and at the small size that suits a CPU."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from tests.support.compare import DEVICE

ON_GPU = DEVICE.type == "cuda"
HALF = torch.float16 if ON_GPU else torch.float32  # hoifast's default precision on the device
DEFAULT_ENGINE = "triton" if ON_GPU else "torch"
PROMPT = "a photo of a person riding a horse"
_takes = count()


@dataclass(frozen=True)
class Workload:
    full: bool
    checkpoint: Path
    detector: Path
    pose_model: Path | None  # None: there is none to run, so its time is not counted

    @property
    def size(self):
        return 512 if self.full else 128

    @property
    def steps(self):
        return 50 if self.full else 10


def new_prompts(number=1):
    """No prompt comes twice, so a cache never spares a contender the text encoder."""
    return [f"{PROMPT} {next(_takes)}" for _ in range(number)]
