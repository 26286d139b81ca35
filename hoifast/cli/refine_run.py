"""A run of `refine`: which pictures it has, which of them are done, and the work on the others."""

from __future__ import annotations

import json
import os
import shlex
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoifast.cli.output import Output, short_stem
from hoifast.cli.repeat import loras_for
from hoifast.cli.run import Report, load_pipeline
from hoifast.errors import InputError, NotFinite, OutOfMemory
from hoifast.files import absolute, exists
from hoifast.imaging.reading import picture_suffixes, read_chunks
from hoifast.loading.source import Lora
from hoifast.loading.spec import ModelSpec
from hoifast.request import Request
from hoifast.result import Result
from hoifast.review.candidates import Candidates
from hoifast.review.folder import STORE, RefinedFolder, job_hash, outcome_of
from hoifast_engines.digests import digest_of, file_digest

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

TALLY = "repaired", "left alone", "could not be judged", "failed"


def is_path(text: str) -> bool:
    """Whether an argument is meant as a file or a folder, even one that is missing."""
    looks_so = text.endswith(("/", os.sep)) or Path(text).suffix.lower() in picture_suffixes()
    return looks_so or bool(text and exists(absolute(text)))


def pictures_in(paths: Sequence[str], output: RefinedFolder) -> tuple[list[Path], list[str]]:
    """Each picture once, and a note on each kind of file that is left out."""
    found, others, suffixes = [], [], picture_suffixes()
    for path in map(absolute, paths):
        if not (exists(path) and path.is_dir()):
            found.append(path)
            continue
        for file in sorted(path.iterdir()):
            is_file = os.path.isfile(file) or not exists(file)  # noqa: PTH113 (a broken link is reported)
            if file.suffix.lower() in suffixes and is_file and not file.name.startswith("."):
                found.append(file)
            elif file.name != STORE and file != absolute(output.path):
                others.append(file)
    own = [file for file in found if output.made(file)]
    left_out = {"results of refine": own, "subfolders, hidden files or no pictures": others}
    notes = [
        f"Left out as {kind}: {', '.join(file.name for file in files[:5])}"
        + (f" and {len(files) - 5} more." if files[5:] else ".")
        for kind, files in left_out.items()
        if files
    ]
    photos = {(file.parent.resolve(), file.name): file for file in found if not output.made(file)}
    if not photos:
        remedy = "give -o another folder to refine results" if own else "give the folder that they lie in"
        raise InputError(f"{paths[0]} holds no pictures to refine: {remedy}")
    return list(photos.values()), notes


def _stems(photos: Sequence[Path]) -> dict[Path, str]:
    """Pictures of one stem are told apart by their suffixes, and then by their folders."""
    stems, names = (Counter(getattr(each, part).casefold() for each in photos) for part in ("stem", "name"))

    def stem(photo: Path) -> str:
        if names[photo.name.casefold()] > 1:
            return f"{photo.parent.name}-{photo.stem}-{photo.suffix[1:].lower()}"
        return f"{photo.stem}-{photo.suffix[1:].lower()}" if stems[photo.stem.casefold()] > 1 else photo.stem

    return {photo: short_stem(stem(photo)) for photo in photos}


@dataclass
class RefineRun:
    photos: Sequence[Path]
    prompt: str | None
    options: dict[str, Any]  # those of `Pipeline.refine`
    files: Output
    folder: RefinedFolder
    report: Report
    tally: Counter[str] = field(default_factory=Counter)

    def refine_all(self, model: dict[str, Any], request: Request, lora_dir: str | None) -> None:
        """Pictures whose recipes name the same LoRAs share one load of the model."""
        groups: dict[tuple[Lora, ...], dict[Path, str]] = defaultdict(dict)
        for photo in self.photos:
            try:
                digest, loras = file_digest(photo), model["loras"]
                if lora_dir is not None:
                    loras = loras_for(photo, self.prompt, request, loras, lora_dir)
                groups[tuple(loras)][photo] = digest
            except OSError as error:
                self.report.failed(InputError(f"{photo} cannot be read: {error.strerror}"))
            except InputError as error:
                self.report.failed(error, str(photo))
        done = 0
        for loras, digests in groups.items():
            try:
                done += self._refine_missing(model | {"loras": loras}, request, digests)
            except InputError as error:
                if loras == tuple(model["loras"]):  # so no picture's own LoRA is to blame
                    raise
                for photo in digests:
                    self.report.failed(error, str(photo))

        say, total = self.report.shown.say, len(self.photos)
        if done:
            say(f"{done} of {total} pictures are done already, in {self.folder.path}.")
        self.tally["failed"] = sum(self.report.lost.values())
        say(f"Of {total}: " + ", ".join(f"{self.tally[name]} {name}" for name in TALLY) + ".")
        if self.tally["failed"] < total:
            say(f"To choose by eye, run: hoifast review {shlex.quote(str(self.folder.path))}")

    def _refine_missing(self, model: dict[str, Any], request: Request, digests: Mapping[Path, str]) -> int:
        """Returns how many had a result already, from their content, this request and these models."""
        spec, jobs, missing = ModelSpec.of(task="generate", **model), {}, {}
        models = spec.fingerprint()
        if finder := self.options.get("regions"):
            models["regions"] = file_digest(finder.path)
        asked = self.prompt, request.model_dump(mode="json", exclude_defaults=True), models
        asked_in_version_3 = self._asked_in_version_3(request, models)
        for photo, digest in digests.items():
            old = digest_of([photo.name, digest, asked_in_version_3])[:16]
            jobs[photo] = job = old if self._is_done(old) else job_hash(photo, digest, asked)
            if self._is_done(job):
                self.tally[outcome_of(self.folder.files[result := self.folder.results[job]])] += 1
                self.report.shown.say(f"{photo.name}: done already, as {result}.")
                self.report.shown.deliver("")
            else:
                missing[photo] = job
        self.folder.begin(spec, jobs)
        if missing:
            self.refine(model, missing)
        return len(jobs) - len(missing)

    def refine(self, model: dict[str, Any], jobs: Mapping[Path, str | None]) -> None:
        """A picture that was given alone has no job hash, and its failure ends the command."""
        stems = _stems(self.photos)
        with load_pipeline(task="generate", **model) as pipeline:
            if len(jobs) > 100:
                pipeline.enable_tuning()
            for (photo, job), future in zip(jobs.items(), self._submitted(pipeline, list(jobs)), strict=True):
                try:
                    result = future.result()
                except (InputError, NotFinite, OutOfMemory) as error:
                    if job is None:
                        raise
                    self.report.failed(error, str(photo))
                    continue
                result = replace(result, origin=result.origin.model_copy(update={"job_hash": job}))
                begun, keep = self.folder.results.get(job or ""), partial(self._keep_candidates, result)
                record = self.files.write(result, stems[photo], "refined", begun, first=keep)
                self.report.written(result, photo.name, record | {"source": str(photo)})
                self.tally[str(result.outcome)] += 1

    def _keep_candidates(self, result: Result) -> None:
        if (job := result.origin.job_hash) and (candidates := Candidates.of_result(result)):
            self.folder.keep(job, candidates)

    def _submitted(self, pipeline: Pipeline, photos: Sequence[Path]) -> Iterator[Future[Result]]:
        """In order, with a batch under way: only that many are read at a time."""

        def submit(index: int, photo: Path) -> Future[Result]:
            def report(at: Any) -> None:
                self.report.shown.advance(replace(at, image=index))

            try:
                return pipeline.submit_refine(photo, self.prompt, progress=report, **self.options)
            except InputError as error:
                (refused := Future[Any]()).set_exception(error)
                return refused

        futures = (submit(*each) for each in enumerate(photos, self.report.shown.done))
        under_way = deque(islice(futures, pipeline.batch_size))
        while under_way:
            yield under_way.popleft()
            under_way.extend(islice(futures, 1))

    def _is_done(self, job: str) -> bool:
        result, made = self.folder.results.get(job), self.folder.files
        return result in made and all(map(exists, self.files.files(result, made[result].round)))

    def _asked_in_version_3(self, request: Request, models: dict[str, Any]) -> object:
        """Results with PNG settings of that version hashed every field that a request then had."""
        old = next((file for file, settings in self.folder.files.items() if settings.version == 3), None)
        if old is None:
            return None
        then = json.loads(read_chunks(old)["hoifast"])["request"]
        now = request.resolved().model_dump(mode="json")
        constants = request.guidance.model_dump(mode="json", exclude_none=True)
        now["guidance"] = {name: constants.get(name, each) for name, each in then["guidance"].items()}
        fields = {name: now.get(name, each) for name, each in then.items()}
        return self.prompt, fields, models, self.files.explain, self.files.keep_all
