"""What IIR's loop asks of a way to repair, and what it lends to one."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from PIL import Image

from hoifast.errors import InputError, Message, Option
from hoifast.imaging.composite import Composite
from hoifast.imaging.reading import flatten
from hoifast.methods.job import DetectScenes, Job
from hoifast.methods.job_state import JobState, SafetyCheck
from hoifast.perception.enlarged import enlarge
from hoifast.perception.findings import CLEAR_GAIN, Finding, find, part_rows, same_person, score_with_hands
from hoifast.perception.scene import Scene
from hoifast.request import Request
from hoifast.rounds import Repaired, Round
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel

Score = Callable[[Image.Image, Scene], float]


class Repair(Protocol):
    def propose(self, start: Round, number: int) -> Job[Round | None]:
        """Makes and scores round `number`'s image from `start`. None if it finds nothing to work on."""


class RepairState(JobState):
    """One image's rounds so far."""

    request: Request

    def __init__(
        self, model: Model | PipelineModel, request: Request, safety: SafetyCheck | None, score: Score | None
    ) -> None:
        super().__init__(model, request, safety)
        self.score = score

    @property
    def best(self) -> Round:
        return self.rounds[self.best_round]

    def record(self, entry: Round) -> None:
        if self.rounds and (entry.requested or entry.gain_over(self.best) > 0):
            self.best_round = len(self.rounds)
        self.rounds.append(entry)

    def analyze(self, pictures: Sequence[Image.Image | Composite]) -> Job[list[Round]]:
        """Finds the scene in each of `pictures`, which have one size, and scores it."""
        with self.timed("perception"):
            composites = list(map(Composite.of, pictures))
            size, scenes = composites[0].size, list[Scene]()
            # Of a large photo, only one preview at a time waits for the detector.
            for group in [[each] for each in composites] if composites[0].is_large else [composites]:
                previews = self.upload([each.preview() for each in group])
                found: list[Scene] = yield DetectScenes(previews, self.request)
                scenes += (enlarge(scene, (previews.shape[3], previews.shape[2]), size) for scene in found)
            return [
                Round(each, scene, self._score(each, scene))
                for each, scene in zip(composites, scenes, strict=True)
            ]

    def findings(self, scene: Scene) -> list[Finding]:
        return find(scene, faces=self.request.faces, min_confidence=self.request.min_confidence)

    def sum_up(self) -> None:
        """Says what is better in the best image, and what resampling has left in it."""
        first, best = self.rounds[0].scene, self.best.scene
        if first is None or best is None:
            return
        for weak in sorted(self.findings(first), key=lambda each: (each.person, each.index)):
            match = same_person(first.people[weak.person], best)
            after = 0.0 if match is None else float(part_rows(match)[weak.index, 2])
            if weak.state != "hidden" and after >= weak.confidence + CLEAR_GAIN:
                self.repairs.append(Repaired(weak.person, weak.part, weak.confidence, after))
        if self.request.resamples and not self.best.requested:
            self.notes += self._left_in(best)

    def _left_in(self, best: Scene) -> Iterator[str]:
        attempts = [attempt for entry in self.rounds for attempt in entry.attempts]
        lost = [each.verdict for attempt in attempts if not attempt.findings for each in attempt.candidates]
        retry = "Try another seed, or a higher ", Option("candidates"), " or ", Option("strength"), "."
        if lost:
            why = "; ".join(dict.fromkeys(lost))
            yield f"The marked region is unchanged, since every candidate was rejected: {why}."
        elif not best.people:
            yield "No person was found, so nothing was resampled."
        findings = self.findings(best)
        if weak := ", ".join(str(each) for each in findings if each.state == "weak"):
            yield Message(f"Still weak: {weak}. ", *retry)
        if doubtful := ", ".join(str(each) for each in findings if each.state == "hidden or broken"):
            yield Message(
                f"Hidden or broken: {doubtful}. To repair them, use ", Option("min_confidence", 0), "."
            )

    def _score(self, picture: Composite, scene: Scene) -> float:
        if self.score is None:
            return score_with_hands(scene) if self.request.resamples else scene.score
        if not math.isfinite(score := float(self.score(flatten(picture.render()), scene))):
            raise InputError(
                f"the score function returned {score}: it must return a finite number", field="score"
            )
        return score
