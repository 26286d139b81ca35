"""The state of one picture's repair, which PIBG and resampling share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from hoifast.errors import InputError, Option
from hoifast.imaging.composite import Composite
from hoifast.imaging.reading import flatten
from hoifast.methods.job import DetectScenes, Job
from hoifast.methods.job_state import JobState, SafetyCheck
from hoifast.perception.enlarged import enlarge
from hoifast.perception.findings import score_with_hands
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.scene import Scene
from hoifast.repairing.interfaces import Critic
from hoifast.repairing.records import NOT_STORED, Regions
from hoifast.request import Request
from hoifast.rounds import Round
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel

Score = Callable[[Image.Image, Scene], float]


@dataclass(frozen=True)
class Judges:
    """What a caller has put in the place of the pose model's judgement."""

    score: Score | None = None
    critic: Critic | None = None
    regions: Regions | None = None


NO_JUDGES = Judges()


class RepairState(JobState):
    """One image's rounds so far."""

    request: Request

    def __init__(
        self,
        model: Model | PipelineModel,
        request: Request,
        safety: SafetyCheck | None,
        perceiver: Perceiver,
        judges: Judges,
    ) -> None:
        super().__init__(model, request, safety)
        self.perceiver, self.judges = perceiver, judges
        self.previewed: dict[Round, Scene] = {}  # each scene as it was found, before it was enlarged
        if judges.critic and judges.score:
            raise InputError(Option("critic"), " and ", Option("score"), " each choose: give one of them")
        if (judges.critic or judges.regions is not None) and not request.resamples:
            given = Option("critic" if judges.critic else "regions")
            raise InputError(given, " needs at least one round of ", Option("method", "resample"))
        if judges.critic or judges.regions is not None:
            self.notes.append(NOT_STORED)

    @property
    def best(self) -> Round:
        return self.rounds[self.best_round]

    def record(self, entry: Round) -> None:
        if self.rounds and entry.gain_over(self.best) > 0:
            self.best_round = len(self.rounds)
        self.rounds.append(entry)

    def analyze(self, picture: Image.Image | Composite) -> Job[Round]:
        """Finds the scene in `picture`, and scores it."""
        with self.timed("perception"):
            composite = Composite.of(picture)
            (scene,) = yield DetectScenes(self.upload([composite.preview()]), self.request)
            return self.scored(composite, scene)

    def scored(self, picture: Composite, previewed: Scene) -> Round:
        scene = enlarge(previewed, picture.preview_size, picture.size)
        entry = Round(picture, scene, self.score(picture, scene))
        self.previewed[entry] = previewed
        return entry

    def score(self, picture: Composite, scene: Scene) -> float:
        if self.judges.score is None:
            return score_with_hands(scene) if self.request.resamples else scene.score
        if not math.isfinite(score := float(self.judges.score(flatten(picture.render()), scene))):
            raise InputError(
                f"the score function returned {score}: it must return a finite number", field="score"
            )
        return score
