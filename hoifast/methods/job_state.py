"""What the jobs of every method gather on the way to a result."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from PIL import Image
from torch import Tensor

from hoifast.repairing.records import Repair
from hoifast.request import Sampling
from hoifast.rounds import Round, Trace
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel

SafetyCheck = Callable[[Tensor], list[bool]]


class JobState:
    def __init__(self, model: Model | PipelineModel, request: Sampling, safety: SafetyCheck | None) -> None:
        self.model, self.request, self.safety = model, request, safety
        self.rounds: list[Round] = []
        self.best_round = 0
        self.repair: Repair | None = None
        self.trace: Trace | None = None
        self.finish: Callable[[], None] | None = None  # what is left to do, if it needs no device
        self.timings: dict[str, float] = defaultdict(float)
        self._uploaded: dict[int, tuple[Image.Image, Tensor]] = {}  # by id, which holding the image reserves
        self.notes = list(model.notes(request))

    def upload(self, images: Sequence[Image.Image]) -> Tensor:
        """uint8 [N, 3, H, W]. The last ones stay on the device, for the detector after the safety checker."""
        self._uploaded = {
            id(image): self._uploaded.get(id(image)) or (image, self.model.upload(image)) for image in images
        }
        return torch.stack([self._uploaded[id(image)][1] for image in images]).permute(0, 3, 1, 2)

    def flags(self, images: Sequence[Image.Image]) -> list[bool]:
        """The safety checker's verdict on each of `images`, which have one size."""
        if self.safety is None:
            return [False] * len(images)
        with self.timed("safety"):
            return self.safety(self.upload(images))

    def flagged(self, image: Image.Image) -> bool:
        """Whether the next round's image must be withheld. If so, a note says it."""
        (flagged,) = self.flags([image])
        if flagged:
            which = f"round {len(self.rounds)}" if self.rounds else "this image"
            self.notes.append(f"The safety checker flagged {which}, so it is withheld.")
        return flagged

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[stage] += time.perf_counter() - start
