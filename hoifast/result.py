"""What a caller gets back."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoifast.errors import HoifastError
from hoifast.imaging import png
from hoifast.imaging.composite import Composite
from hoifast.rounds import Repaired, Round, Trace

if TYPE_CHECKING:
    from PIL.Image import Image

    from hoifast.perception.findings import Finding
    from hoifast.perception.scene import Scene


@dataclass(frozen=True, eq=False)
class Analysis:
    """What hoifast sees in a picture."""

    score: float
    scene: Scene
    findings: tuple[Finding, ...]  # the joints and hands of low confidence, the least confident first

    @property
    def weak(self) -> tuple[Finding, ...]:
        """Those that `refine` would resample."""
        return tuple(each for each in self.findings if each.state == "weak")


@dataclass(frozen=True, eq=False)
class Result:
    """One request's image, and how it came about."""

    request: Any  # a `Request` or an `InpaintRequest`, with the size filled in
    rounds: tuple[Round, ...]  # entry 0 is the draft or the input; an inpainting has only its result
    origin: png.Origin
    model_path: Path | None  # None for a diffusers pipeline that was already loaded
    timings: dict[str, float]  # seconds of wall time, which the images of a batch share
    warnings: tuple[str, ...]
    trace: Trace | None = None
    best_round: int = 0  # the first of the highest score, unless the user said what to repaint
    repairs: tuple[Repaired, ...] = ()

    @property
    def image(self) -> Image | None:
        """None only if `flagged`."""
        return self.rounds[self.best_round].image

    @property
    def flagged(self) -> bool:
        return self.rounds[self.best_round].flagged

    @property
    def changed(self) -> bool:
        """Whether a round improved on the draft or the input."""
        return self.best_round > 0

    @property
    def summary(self) -> str:
        """What happened, such as "repaired the left knee, 0.21 → 0.93" or "unchanged"."""
        first, best = self.rounds[0], self.rounds[self.best_round]
        if self.flagged:
            return "withheld by the safety checker"
        if self.origin.task == "inpaint" or best.requested:
            return "repainted the marked region"
        if not self.changed:
            return "unchanged"
        if not self.repairs:
            return f"raised the score, {first.score:.3f} → {best.score:.3f}"
        worst = sorted(self.repairs, key=lambda each: each.before)
        more = [f"{len(worst) - 2} more joints"] if len(worst) > 3 else []
        return "repaired " + "; ".join([*map(str, worst[: 2 if more else 3]), *more])

    @property
    def seed(self) -> int:
        return self.request.seed

    @property
    def engine(self) -> str:
        return self.origin.engine

    def save(self, path: str | Path, *, round: int | None = None, replace: bool = True) -> None:
        """Writes the best image, or that of `round`, as a PNG that carries its settings."""
        image, settings = self._with_settings(round)
        png.write(image, Path(path), settings, replace=replace)

    def to_png(self, *, round: int | None = None) -> bytes:
        """The file that `save` writes."""
        return png.encode(*self._with_settings(round))

    def explain(self) -> Image:
        """One picture of what was found, what was guided, and what came of it."""
        from hoifast.explain.inpainting import explain_inpainting
        from hoifast.explain.rounds import explain
        from hoifast.perception.findings import find

        picture, box = Composite.of(self._unflagged(self.best_round).picture), self.rounds[0].box
        if self.trace is not None and box is not None:
            return explain_inpainting(
                self.trace, picture.view(box, self.trace.before.size), self.request, self.warnings
            )
        start = "Input" if self.origin.task == "refine" else "Draft"
        request = self.request
        as_asked = partial(find, faces=request.faces, min_confidence=request.min_confidence)
        return explain(
            self.rounds, self.best_round, request.prompt, start, resamples=request.resamples, find=as_asked
        )

    def to_json(self) -> dict[str, Any]:
        record = {
            "prompt": self.request.prompt,
            "seed": self.seed,
            "engine": self.engine,
            "model_path": self.model_path and str(self.model_path),
            "flagged": self.flagged,
            "timings": self.timings,
            "warnings": list(self.warnings),
        }
        if self.origin.task == "inpaint":
            placed = {name: getattr(self.request, name) for name in ("object", "placement")}
            return record | placed | {"adapter": self.origin.adapter, "crop": self.rounds[0].box}
        record |= {
            "summary": self.summary,
            "changed": self.changed,
            "repairs": list(map(asdict, self.repairs)),
        }
        return record | {"best_round": self.best_round, "rounds": [entry.to_json() for entry in self.rounds]}

    def _with_settings(self, round: int | None) -> tuple[Image, png.Settings]:
        index = self.best_round if round is None else range(len(self.rounds))[round]
        settings = png.Settings(request=self.request, origin=self.origin, round=index)
        return self._unflagged(index).image, settings

    def _unflagged(self, index: int) -> Any:
        if self.rounds[index].flagged:
            raise HoifastError("the safety checker flagged this image, so it was not kept: try another seed")
        return self.rounds[index]
