"""What the jobs of every method gather on the way to a result."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PIL import Image
from torch import Tensor

from hoifast.request import Sampling
from hoifast.rounds import Round, Trace
from hoifast.sampling.model import Model

SafetyCheck = Callable[[Tensor], list[bool]]


class JobState:
    def __init__(self, model: Model, request: Sampling, safety: SafetyCheck | None) -> None:
        self.model, self.request, self.safety = model, request, safety
        self.rounds: list[Round] = []
        self.trace: Trace | None = None
        self.finish: Callable[[], None] | None = None  # what is left to do, if it needs no device
        self.timings: dict[str, float] = defaultdict(float)
        self.notes = [
            f"The {name} is too long for the text encoder. This was cut: {cut}"
            for name, text in (("prompt", request.prompt), ("negative prompt", request.negative_prompt))
            if (cut := model.text.cut(text))
        ]

    def flagged(self, image: Image.Image) -> bool:
        """If the safety checker flags it, an empty round takes its place."""
        if self.safety is None:
            return False
        with self.timed("safety"):
            (flagged,) = self.safety(self.model.upload(image).permute(2, 0, 1)[None])
        if flagged:
            which = f"round {len(self.rounds)}" if self.rounds else "this image"
            self.notes.append(f"The safety checker flagged {which}, so it is withheld.")
            self.rounds.append(Round(None))
        return flagged

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[stage] += time.perf_counter() - start
