"""Turns candidates into outcomes: read, inpaint, detect, score, label and encode. It touches no data file."""

from __future__ import annotations

import io
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from PIL import Image

from hoifast.data.checks import Unusable
from hoifast.data.hico import Pair
from hoifast.errors import InputError, NotFinite, Option
from hoifast.synthesis.draws import Draw
from hoifast.synthesis.labels import Detection, Target
from hoifast.synthesis.ledger import Record, Verdict, stored
from hoifast.synthesis.settings import Settings
from hoifast.synthesis.summary import preview

if TYPE_CHECKING:
    from hoifast.perception.verbs import VerbScorer
    from hoifast.pipeline import Pipeline
    from hoifast.result import Result
    from hoifast.synthesis.detectors import BoxDetector
    from hoifast.synthesis.models import WorkerSpec

MIN_RECORDED_SCORE = 0.1  # under the thresholds, so that a rejection can say how close it came
JPEG_QUALITY = 95


@dataclass(frozen=True)
class Candidate:
    draw: Draw
    photo: bytes | str  # the source file, or why it cannot be read


@dataclass(frozen=True)
class Outcome:
    record: Record  # the run adds its file name
    picture: bytes | None = None  # the image's file if it is accepted, else a preview
    details: dict[str, Any] = field(default_factory=dict)  # the inpainting's `Result.to_json`


@dataclass
class _Trial:
    """A candidate on its way through the worker."""

    draw: Draw
    target: Target
    verdict: Verdict = "accepted"  # until a check fails
    cause: str | None = None
    result: Result | None = None
    image: Image.Image | None = None
    people: Sequence[Detection] = ()  # those that reach their least score
    things: Sequence[Detection] = ()
    pairs: Sequence[Pair] = ()
    scores: dict[str, float] = field(default_factory=dict)


class Worker:
    """Threads may share it."""

    def __init__(
        self, pipeline: Pipeline, detector: BoxDetector, scorer: VerbScorer | None, settings: Settings
    ) -> None:
        self.pipeline, self.detector, self.scorer, self.settings = pipeline, detector, scorer, settings
        own_threshold = scorer.threshold if scorer else None
        self.least_verb_score = (own_threshold or 0) if settings.verb_score is None else settings.verb_score

    @classmethod
    def load(cls, spec: WorkerSpec, settings: Settings) -> Self:
        from hoifast.perception.verbs import load_scorer
        from hoifast.pipeline import Pipeline
        from hoifast.runtime.registry import find_device
        from hoifast.synthesis.detectors import load_detector

        device = find_device(spec.inpainting.device, spec.inpainting.engine)
        detector = load_detector(str(spec.detector.place), device, spec.detector.revision)
        if not detector.knows("person"):
            raise InputError(
                Option("detector"), f" needs a class 'person', which {spec.detector.place} lacks"
            )
        scorer = load_scorer(str(spec.scorer), device) if spec.scorer else None
        pipeline = Pipeline.from_spec(spec.inpainting)
        pipeline.enable_tuning()
        return cls(pipeline, detector, scorer, settings)

    def close(self) -> None:
        self.pipeline.close()

    def __call__(self, chunk: Sequence[Candidate]) -> list[Outcome]:
        trials = [_Trial(each.draw, Target.of(each.draw)) for each in chunk]
        photos = [self._read(trial, each.photo) for trial, each in zip(trials, chunk, strict=True)]
        # All are submitted before any is awaited, so that they start as one batch.
        futures = [(t, self._submit(t, photo)) for t, photo in zip(trials, photos, strict=True) if photo]
        for trial, future in futures:
            try:
                trial.result = future.result()
                trial.image = trial.result.image
                trial.verdict = "accepted" if trial.image else "flagged by the safety checker"
            except NotFinite:
                trial.verdict = "not finite"
        self._detect([trial for trial in trials if trial.image])
        if self.scorer:
            self._score_verbs(self.scorer, [trial for trial in trials if trial.pairs])
        return list(map(self._outcome, trials))

    def _read(self, trial: _Trial, photo: bytes | str) -> Image.Image | None:
        """None if the trial ends here."""
        try:
            if isinstance(photo, str):
                raise Unusable(photo)
            picture = trial.draw.image.read_photo(photo)
        except Unusable as error:
            trial.verdict, trial.cause = "skipped", str(error)
            return None
        if not self.detector.knows(trial.target.name):
            trial.verdict = "object unknown to the detector"
            return None
        trial.target = trial.target.laid_out(trial.draw, picture.size)
        return picture

    def _submit(self, trial: _Trial, photo: Image.Image) -> Future[Result]:
        request = trial.target.request(self.settings, trial.draw.seed)
        try:
            return self.pipeline.submit_inpaint(photo, request)
        except InputError:
            if request.placement != "token":
                raise
        # Many verbs have pushed the object's name past the text encoder's last token.
        return self.pipeline.submit_inpaint(photo, request.replace(placement="prompt"))

    def _detect(self, trials: list[_Trial]) -> None:
        least = self.settings.person_score, self.settings.object_score
        floor = min(MIN_RECORDED_SCORE, *least)
        found = self.detector(
            [(t.image, name, floor) for t in trials if t.image for name in ("person", t.target.name)]
        )
        for trial, *seen in zip(trials, found[::2], found[1::2], strict=True):
            trial.people, trial.things = (
                [each for each in detections if each.score >= limit]
                for detections, limit in zip(seen, least, strict=True)
            )
            trial.verdict, trial.pairs = trial.target.judge(trial.people, trial.things)
            for kind, detections, limit in zip(("person", "object"), seen, least, strict=True):
                if trial.verdict == f"no {kind}":
                    trial.cause = f"{kind} score {limit:g}"
                scores = {box: score for score, box in sorted(trial.target.repainted(detections))}
                labelled = [scores[getattr(pair, kind)] for pair in trial.pairs]
                if scores:
                    trial.scores[kind] = min(labelled, default=max(scores.values()))

    def _score_verbs(self, scorer: VerbScorer, trials: list[_Trial]) -> None:
        """A softmax shares one probability among an object's verbs, so a pair's verbs are added up."""
        from hoifast.perception.verbs import Query

        queries = [
            (trial, Query(trial.image, pair.person, pair.object, trial.target.name, trial.target.verbs))
            for trial in trials
            for pair in trial.pairs
            if trial.image and pair.category == trial.draw.category
        ]
        for (trial, query), by_verb in zip(queries, scorer([query for _, query in queries]), strict=True):
            if trial.draw.category.verb in by_verb:
                score = sum(by_verb.get(verb, 0) for verb in query.verbs)
                trial.scores["verb"] = min(score, trial.scores.get("verb", 1))
        for trial in trials:
            if trial.scores.get("verb", 0) < self.least_verb_score:
                trial.verdict = "wrong action" if "verb" in trial.scores else "verb unknown to the scorer"
                trial.cause = f"verb score {self.least_verb_score:g}" if "verb" in trial.scores else None

    def _outcome(self, trial: _Trial) -> Outcome:
        draw, target = trial.draw, trial.target
        record = Record(
            category_id=draw.category.id,
            attempt=draw.attempt,
            source=draw.image.name,
            boxes=target.holes,
            prompt=target.prompt,
            seed=draw.seed,
            verdict=trial.verdict,
            cause=trial.cause,
            scores={kind: round(score, 4) for kind, score in trial.scores.items()},
        )
        if trial.result is None or trial.image is None:
            return Outcome(record)
        if trial.verdict != "accepted":
            boxes = ([each.box for each in found] for found in (trial.people, trial.things))
            return Outcome(record, preview(trial.image, *boxes))
        labels = {"size": trial.image.size, "made": stored(trial.pairs), "kept": stored(target.kept)}
        file = io.BytesIO()
        if self.settings.image_format == "png":
            file.write(trial.result.to_png())
        else:
            profile = trial.image.info.get("icc_profile")
            trial.image.save(file, "JPEG", quality=JPEG_QUALITY, icc_profile=profile)
        return Outcome(Record.model_validate(dict(record) | labels), file.getvalue(), trial.result.to_json())
