"""What a caller gets back."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoifast.errors import HoifastError, InputError
from hoifast.imaging import png
from hoifast.imaging.composite import Composite
from hoifast.rounds import Round, Trace

if TYPE_CHECKING:
    from PIL.Image import Image

    from hoifast.perception.findings import Finding, Repaired
    from hoifast.perception.scene import Scene
    from hoifast.repairing.records import Outcome, Repair


@dataclass(frozen=True, eq=False)
class Analysis:
    """What hoifast sees in a picture."""

    score: float
    scene: Scene
    findings: tuple[Finding, ...]  # the joints and hands of low confidence, the least confident first

    @property
    def weak(self) -> tuple[Finding, ...]:
        """Those that are in view. Low confidence does not show that a limb is broken."""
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
    best_round: int = 0  # the repair's, if it changed anything, and else the first of the highest score
    repair: Repair | None = None  # the regions and their candidates, if the method resamples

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
    def outcome(self) -> Outcome | None:
        """None for an inpainting, or if `flagged`."""
        if self.flagged or self.origin.task == "inpaint":
            return None
        return "repaired" if self.changed else "could not be judged" if self._unjudged else "left alone"

    @property
    def summary(self) -> str:
        """What happened, such as "repaired the left leg" or "unchanged"."""
        first, best = self.rounds[0], self.rounds[self.best_round]
        if self.outcome is None:
            return "withheld by the safety checker" if self.flagged else "repainted the marked region"
        if not self.changed:
            return f"could not be judged: {self._unjudged}" if self._unjudged else "unchanged"
        if self.repair and best.attempts:
            return self.repair.summary
        if best.gain_over(first) < 0.001:
            return "raised the score by under 0.001"
        return f"raised the score, {first.score:.3f} → {best.score:.3f}"

    @property
    def repairs(self) -> tuple[Repaired, ...]:
        """The weak joints and hands that are better in `image`."""
        from hoifast.perception.findings import repaired

        first, best = self.rounds[0].scene, self.rounds[self.best_round].scene
        return tuple(repaired(first, best, faces=self.request.faces)) if first and best else ()

    @property
    def _unjudged(self) -> str | None:
        """Why nothing could be judged, if so."""
        if (scene := self.rounds[0].scene) is None:
            return "no round of repair was asked for"
        if self.repair:
            return self.repair.unjudged
        return None if scene.people else "no person was found"

    def choose(self, attempt: int, candidate: int | None) -> Result:
        """With another candidate of `repair.attempts[attempt]`, or with None the original. Not scored."""
        if self.repair is None or (start := self.rounds[-1].start) is None:
            raise InputError("no region was resampled, so there is no candidate to choose")
        repair, earlier = self.repair.choose(attempt, candidate), self.rounds[:-1]
        last = Round(repair.picture, attempts=repair.attempts, start=start)
        best = len(earlier) if repair.outcome == "repaired" else earlier.index(start)
        return replace(self, rounds=(*earlier, last), best_round=best, repair=repair)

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

        picture, box = Composite.of(self._unflagged(self.best_round).picture), self.rounds[0].box
        if self.trace is not None and box is not None:
            after = picture.view(box, self.trace.before.size)
            return explain_inpainting(self.trace, after, self.request, self.warnings)
        start = "Input" if self.origin.task == "refine" else "Draft"
        return explain(self.rounds, self.best_round, self.request.prompt, start)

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
            "outcome": self.outcome,
            "summary": self.summary,
            "changed": self.changed,
            "repairs": list(map(asdict, self.repairs)),
        }
        return record | {"best_round": self.best_round, "rounds": [entry.to_json() for entry in self.rounds]}

    def _with_settings(self, round: int | None) -> tuple[Image, png.Settings]:
        index = self.best_round if round is None else range(len(self.rounds))[round]
        settings = png.Settings(request=self.request, origin=self.origin, round=index, outcome=self.outcome)
        return self._unflagged(index).image, settings

    def _unflagged(self, index: int) -> Any:
        if self.rounds[index].flagged:
            raise HoifastError("the safety checker flagged this image, so it was not kept: try another seed")
        return self.rounds[index]
