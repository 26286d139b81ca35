"""Turns candidates into outcomes: read, inpaint, detect, label and encode. It touches no data file."""

from __future__ import annotations

import io
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from PIL import Image

from hoifast.boxes import area, overlap
from hoifast.data.hico import Labelled
from hoifast.errors import InputError, NotFinite
from hoifast.imaging.reading import read_image
from hoifast.synthesis.labels import Target
from hoifast.synthesis.plan import Draw
from hoifast.synthesis.records import Record, Verdict, stored
from hoifast.synthesis.settings import Settings

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline
    from hoifast.result import Result
    from hoifast.synthesis.detectors import Finder
    from hoifast.synthesis.models import Models


@dataclass(frozen=True)
class Candidate:
    draw: Draw
    photo: bytes | str  # the source file, or why it cannot be read


@dataclass(frozen=True)
class Outcome:
    record: Record  # as yet with no file name
    png: bytes | None = None
    details: dict[str, Any] = field(default_factory=dict)  # the inpainting's `Result.to_json`


class Worker:
    """Threads may share it."""

    def __init__(self, pipeline: Pipeline, finder: Finder, settings: Settings) -> None:
        self.pipeline, self.finder, self.settings = pipeline, finder, settings

    @classmethod
    def load(cls, models: Models, settings: Settings, batch_size: int) -> Self:
        from hoifast.pipeline import Pipeline
        from hoifast.runtime.registry import find_device
        from hoifast.synthesis.detectors import load_finder

        options = models.options
        device = find_device(options.get("device", "auto"), options.get("engine", "auto"))
        finder = load_finder(models.detector, device)
        if not finder.knows("person"):
            raise InputError(f"the detector {models.detector} has no class 'person': give another --detector")
        return cls(Pipeline.load(task="inpaint", batch_size=batch_size, **options), finder, settings)

    def close(self) -> None:
        self.pipeline.close()

    def __call__(self, chunk: Sequence[Candidate]) -> list[Outcome]:
        trials = [_Trial(each.draw, Target.of(each.draw.pair, each.draw.image.pairs)) for each in chunk]
        photos = [self._read(trial, each.photo) for trial, each in zip(trials, chunk, strict=True)]
        # Back to back, so that they start as one batch.
        futures = [(t, self._submit(t, photo)) for t, photo in zip(trials, photos, strict=True) if photo]
        painted, queries = [], []
        for trial, future in futures:
            try:
                result = future.result()
            except NotFinite:
                trial.end("not finite")
                continue
            if result.image is None:
                trial.end("flagged by the safety checker")
                continue
            painted.append((trial, result, result.image.size))
            queries.append((result.image, "person", self.settings.person_score))
            queries.append((result.image, trial.target.name, self.settings.object_score))
        found = self.finder(queries)
        for (trial, result, size), people, things in zip(painted, found[::2], found[1::2], strict=True):
            verdict, made = trial.target.judge(people, things)
            if made:
                trial.end(verdict, result, size=size, made=stored(made), kept=stored(trial.target.kept))
            else:
                trial.end(verdict)
        return [trial.outcome for trial in trials]

    def _submit(self, trial: _Trial, photo: Image.Image) -> Future[Result]:
        request = self.settings.request(trial.target, trial.draw.seed)
        try:
            return self.pipeline.submit_inpaint(photo, request)
        except InputError:
            if request.placement != "token":
                raise
        # Many verbs have pushed the object's name past the text encoder's last token.
        return self.pipeline.submit_inpaint(photo, request.replace(placement="prompt"))

    def _read(self, trial: _Trial, photo: bytes | str) -> Image.Image | None:
        """None if the trial ends here."""
        try:
            picture = _decode(photo, trial.draw.image)
        except InputError as error:
            trial.end("skipped", cause=str(error))
            return None
        if not self.finder.knows(trial.target.name):
            trial.end("object unknown to the detector")
            return None
        trial.target = trial.target.within(picture.size)
        return picture


@dataclass
class _Trial:
    draw: Draw
    target: Target
    outcome: Outcome = field(init=False)

    def end(self, verdict: Verdict, result: Result | None = None, **fields: Any) -> None:
        record = Record(
            category_id=self.draw.pair.category.id,
            attempt=self.draw.attempt,
            source=self.draw.image.name,
            boxes=(self.target.person, self.target.object),
            prompt=self.target.prompt,
            seed=self.draw.seed,
            verdict=verdict,
            **fields,
        )
        self.outcome = Outcome(record, result.to_png(), result.to_json()) if result else Outcome(record)


def _decode(photo: bytes | str, labels: Labelled) -> Image.Image:
    """A picture that was scaled or turned since it was labelled would give wrong labels, and is refused."""
    if isinstance(photo, str):
        raise InputError(photo)
    picture = read_image(io.BytesIO(photo), may_turn=labels.size is not None)
    size = "{}×{}".format(*picture.size)
    if labels.size not in (None, picture.size):
        raise InputError("it is {}, but was labelled at {}×{}".format(size, *labels.size or ()))
    for box in (box for pair in labels.pairs for box in (pair.person, pair.object)):
        if overlap(box, (0, 0, *picture.size)) < area(box) / 2:
            raise InputError(f"it is {size}, and one of its boxes lies mostly outside that")
    return picture
