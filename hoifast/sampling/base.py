"""What the methods can ask of a model of any family."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hoifast.errors import Message, Option
from hoifast.presets import ResampleCalibration
from hoifast.request import Sampling
from hoifast.sampling.tensors import TensorOptions

R = TypeVar("R", bound=Sampling)


class ImageModel(ABC):
    """`Model` runs a U-Net on an engine, and `PipelineModel` leaves the sampling to diffusers."""

    inpaints = False  # whether it was trained to inpaint, and does nothing else

    def __init__(
        self, device: torch.device, calibration: ResampleCalibration, native_size: int, factor: int
    ) -> None:
        self.device, self.calibration = device, calibration
        self.native_size = native_size  # the side of the pictures that it was trained on
        self.factor = factor  # the side of the smallest block of pixels that it can repaint
        self.tensors: TensorOptions = {}

    @abstractmethod
    def completed(self, request: R) -> R:
        """With this model's defaults for what the caller left out. What it cannot do is refused."""

    @staticmethod
    def _nearest(request: R, name: str, value: Any) -> R:
        """A picture is repeated as far as it can be: with `value` for a setting that this model lacks."""
        stored, repeats = Option(name, getattr(request, name)), request.repeats
        note = Message("This model cannot repeat ", stored, ", and uses ", Option(name, value), ".")
        return request.replace(**{name: value}).repeating(repeats.origin, (*repeats.notes, note))

    def with_tensors(self, tensors: TensorOptions) -> Self:
        """The same model, for one call's jobs."""
        view = copy.copy(self)
        view.tensors = tensors
        return view

    def notes(self, request: Sampling) -> Iterator[str]:
        if self.tensors:
            given = " and ".join(self.tensors)
            yield f"Stored settings do not hold the {given}, so they will not make this picture again."

    def generator(self, request: Sampling) -> torch.Generator:
        """The caller's, or one on the CPU, so that a seed means the same everywhere."""
        return self.tensors.get("generator") or torch.Generator().manual_seed(request.seed)

    def upload(self, image: Image.Image) -> Tensor:
        """uint8 [H, W, 3] on the model's device."""
        return torch.from_numpy(np.array(image)).to(self.device)
