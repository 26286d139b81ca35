"""What a caller gets back."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import png
from .errors import HoifastError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    from .perception.scene import Scene
    from .request import Request


@dataclass(frozen=True, eq=False)
class Round:
    """The draft or the input, or one guided image. One that the safety checker flagged holds nothing."""

    image: Image | None
    scene: Scene | None = None  # what was found in `image`; None if it was not looked at
    score: float | None = None
    masks: NDArray[np.bool_] | None = None  # [steps, 2, h, w]: the pose and interaction masks that guided it
    box: tuple[int, int, int, int] | None = None  # the part of `image` that the masks cover, if not all

    @property
    def flagged(self) -> bool:
        return self.image is None

    def to_json(self) -> dict[str, Any]:
        return {
            "score": self.score,
            "flagged": self.flagged,
            "joints": [] if self.scene is None else self.scene.joints.tolist(),
            "part_joints": [] if self.scene is None else self.scene.part_joints.tolist(),
            "contacts": [] if self.scene is None else self.scene.contacts.tolist(),
        }


@dataclass(frozen=True, eq=False)
class Result:
    request: Request  # with the size filled in
    rounds: tuple[Round, ...]  # entry 0 is the draft or the input
    origin: png.Origin
    model_path: Path
    timings: dict[str, float]  # seconds of wall time, which the images of a batch share
    warnings: tuple[str, ...]

    @property
    def best_round(self) -> int:
        """The first of the highest score."""
        scores = {index: entry.score for index, entry in enumerate(self.rounds) if entry.score is not None}
        return max(scores, key=scores.__getitem__, default=0)

    @property
    def image(self) -> Image | None:
        """None only if `flagged`."""
        return self.rounds[self.best_round].image

    @property
    def flagged(self) -> bool:
        return self.image is None

    @property
    def seed(self) -> int:
        return self.request.seed

    @property
    def engine(self) -> str:
        return self.origin.engine

    def save(self, path: str | Path, *, round: int | None = None, replace: bool = True) -> None:
        """Writes the best image, or that of `round`, as a PNG that carries its settings."""
        index = self.best_round if round is None else range(len(self.rounds))[round]
        settings = png.Settings(request=self.request, origin=self.origin, round=index)
        png.write(self._image_of(index), Path(path), settings, replace=replace)

    def explain(self) -> Image:
        """One picture of what was found, what was guided, and what came of it."""
        from .explain import explain

        self._image_of(self.best_round)
        start = "Input" if self.origin.task == "refine" else "Draft"
        return explain(self.rounds, self.best_round, self.request.prompt, start)

    def to_json(self) -> dict[str, Any]:
        return {
            "prompt": self.request.prompt,
            "seed": self.seed,
            "engine": self.engine,
            "model_path": str(self.model_path),
            "flagged": self.flagged,
            "timings": self.timings,
            "warnings": list(self.warnings),
            "best_round": self.best_round,
            "rounds": [entry.to_json() for entry in self.rounds],
        }

    def _image_of(self, index: int) -> Image:
        image = self.rounds[index].image
        if image is None:
            raise HoifastError("the safety checker flagged this image, so it was not kept: try another seed")
        return image
