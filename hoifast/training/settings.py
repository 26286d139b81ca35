"""A training run's options: the recipe, which decides the weights, and the rest, which does not."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveInt

from hoifast.request import DtypeName, Options, Side

Stage = Literal["controlnet", "lora"]
ScheduleName = Literal["constant", "cosine"]
DeviceName = Literal["auto", "cpu", "cuda"]
SavedDtype = Literal["fp32", "fp16"]
Width = Annotated[int, Field(gt=0, le=1280)]  # no layer of the U-Net is wider


class Recipe(Options):
    """The defaults are the paper's, where it has one."""

    steps: int | None = Field(default=None, gt=0, le=10**9)  # None: one pass over the examples
    batch_size: int = Field(default=16, gt=0, le=2**16)  # of one update, over all processes and passes
    learning_rate: float = Field(gt=0)
    schedule: ScheduleName = "constant"
    warmup: int = Field(default=0, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)
    clip_norm: float = Field(default=1.0, gt=0)
    size: Side | None = None  # None: the model's own
    min_area: float | None = Field(default=None, ge=0)  # None: the paper's rule for the kind of data
    precision: DtypeName = "auto"
    cache_latents: bool = False
    seed: int = Field(default=0, ge=0, lt=2**63)

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 0."""
        decay = (1 + math.cos(math.pi * step / steps)) / 2 if self.schedule == "cosine" else 1.0
        return self.learning_rate * decay * min(1.0, (step + 1) / max(1, self.warmup))


class ControlNetRecipe(Recipe):
    stage: ClassVar[Stage] = "controlnet"
    learning_rate: float = Field(default=1e-5, gt=0)
    embedding_channels: tuple[Width, ...] = (16, 32, 96, 256)


class LoraRecipe(Recipe):
    stage: ClassVar[Stage] = "lora"
    learning_rate: float = Field(default=5e-6, gt=0)
    rank: Width = 64
    alpha: PositiveInt = 32


class Data(Options):
    annotations: Path
    images: Path
    captions: Path | None = None
    max_bad: float = Field(default=0.02, ge=0, le=1)  # the share of images that may be missing or unusable


class Running(Options):
    """What may change between a run and its resumption."""

    device: DeviceName = "auto"
    accumulate: PositiveInt = 1
    gradient_checkpointing: bool = False
    workers: int | None = Field(default=None, ge=0, le=256)
    checkpoint_every: PositiveInt = 500
    sample_every: int = Field(default=500, ge=0)
    safety_checker: bool = True
    save_dtype: SavedDtype = "fp32"
