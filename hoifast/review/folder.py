"""An output folder of `refine`. Each result's PNG holds the hash of its job, so its name does not matter."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from hoifast.errors import InputError
from hoifast.files import write_file
from hoifast.imaging.png import Settings, read_settings
from hoifast.loading.spec import OPTIONS, ModelSpec
from hoifast.review.candidates import Candidates, parse
from hoifast_engines.digests import digest_of

STORE = ".hoifast"
TAG = re.compile(r"\.(explain|round\d+)$")  # ends the stem of a file that goes with a result


class Run(BaseModel):
    """The jobs of one command that share their models."""

    version: int = 1
    started: float = Field(default_factory=time.time)
    models: dict[str, Any]  # the arguments of `Pipeline.load`, and those of `Lora` for each of its LoRAs
    jobs: dict[str, str]  # by a digest of the source's path


class RefinedFolder:
    """Its results are read once, at their first use."""

    def __init__(self, path: Path) -> None:
        self.path, self.store = path, path / STORE
        self._unrecorded: Run | None = None

    @cached_property
    def files(self) -> dict[Path, Settings]:
        """Those that `refine` wrote."""
        found = {file: refined(file) for file in sorted(self.path.glob("*.png"))}
        return {file: settings for file, settings in found.items() if settings}

    @cached_property
    def results(self) -> dict[str, Path]:
        """Where each job's result is, or was if only its rounds or its explanation are left."""

        def rank(file: Path) -> tuple[bool, bool, int]:
            """Highest for the result itself, and lower for a copy of it."""
            return not TAG.search(file.stem), "-refined" in file.stem, -len(file.name)

        files = sorted(self.files, key=rank)
        return {self.files[file].origin.job_hash or file.name: untagged(file) for file in files}

    def made(self, file: Path) -> bool:
        """The explanations of release 0.3.0 hold no settings, and are known by their results."""
        own = self.path / file.name
        is_result = own in self.files or untagged(own) in self.files
        return is_result and file.parent.resolve() == self.path.resolve()

    def current(self) -> dict[Path, Run | None]:
        """Each source's latest result, with its run if one is recorded.

        A source is the same one if it has the same path, or the same name and content.
        """
        runs = [parse(Run, file.read_bytes(), str(file)) for file in self.store.glob("run-*.json")]
        runs.sort(key=lambda run: run.started)
        present = {job: file for job, file in self.results.items() if file in self.files}
        listed = [(path, job, run) for run in runs for path, job in run.jobs.items() if job in present]
        by_path = {path: job for path, job, _ in listed}
        run_of = {job: run for _, job, run in listed}
        jobs = [job for job in present if job not in run_of]
        jobs += [job for path, job, _ in listed if by_path[path] == job]
        by_content = {job.partition("/")[0]: job for job in jobs}
        return dict(sorted({present[job]: run_of.get(job) for job in by_content.values()}.items()))

    def begin(self, spec: ModelSpec, jobs: Mapping[Path, str]) -> None:
        """Makes these jobs' results the current ones. There is no store while the PNGs alone say enough."""
        models = {name: getattr(spec, name) for name in OPTIONS}
        models["loras"] = [astuple(lora) for lora in spec.loras]
        by_source = {digest_of(str(source.resolve()))[:16]: job for source, job in jobs.items()}
        self._unrecorded = Run(models=models, jobs=by_source)
        has_own_files = spec.loras or spec.embeddings or any(isinstance(x, Path) for x in models.values())
        if has_own_files or self.store.exists() or self.results.keys() - jobs.values():
            self._record()

    def candidates(self, job: str | None) -> Candidates | None:
        file = self._candidates_file(job)
        return parse(Candidates, file.read_bytes(), str(file)) if job and file.is_file() else None

    def keep(self, job: str, candidates: Candidates) -> None:
        self._record()
        write_file(self._candidates_file(job), candidates.model_dump_json().encode())

    def _record(self) -> None:
        if run := self._unrecorded:
            text = json.dumps(run.model_dump(), default=str)  # pydantic refuses a path that is not Unicode
            write_file(self.store / f"run-{digest_of(run.jobs)[:16]}.json", text.encode())
        self._unrecorded = None

    def _candidates_file(self, job: str | None) -> Path:
        return self.store / f"candidates-{digest_of(job)[:16]}.json"  # a PNG's text is no safe name


def refined(file: Path) -> Settings | None:
    """The settings of a file whose last step was `refine`. A link may lead anywhere, so it has none."""
    if file.is_file() and not file.is_symlink():
        with suppress(InputError):
            if (settings := read_settings(file)).origin.task == "refine":
                return settings
    return None


def job_hash(source: Path, digest: str, asked: object) -> str:
    """Before its slash it depends on the source alone, so a source's results can be told from the PNGs."""
    return f"{digest_of([source.name, digest])[:12]}/{digest_of([source.name, digest, asked])[:16]}"


def outcome_of(settings: Settings) -> str:
    return settings.outcome or ("repaired" if settings.round else "left alone")


def untagged(file: Path) -> Path:
    return file.with_name(TAG.sub("", file.stem) + file.suffix)
