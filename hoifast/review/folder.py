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
        by_rank = sorted(self.files, key=lambda file: (not TAG.search(file.stem), "-refined" in file.stem))
        return {self.files[file].origin.job_hash or file.name: untagged(file) for file in by_rank}

    def made(self, file: Path) -> bool:
        """The explanations of release 0.3.0 hold no settings, and are known by their results."""
        own = self.path / file.name
        return (
            own in self.files or untagged(own) in self.files
        ) and file.parent.resolve() == self.path.resolve()

    def current(self) -> dict[Path, Run | None]:
        """Each source's result of the latest run that has one, and the results that no run lists."""
        runs = [parse(Run, file.read_bytes(), str(file)) for file in self.store.glob("run-*.json")]
        present = {job: file for job, file in self.results.items() if file in self.files}
        latest = {
            source: (present[job], run)
            for run in sorted(runs, key=lambda run: run.started)
            for source, job in run.jobs.items()
            if job in present
        }
        listed = {job for run in runs for job in run.jobs.values()}
        unlisted: dict[Path, Run | None] = {file: None for job, file in present.items() if job not in listed}
        return dict(sorted((unlisted | dict(latest.values())).items()))

    def begin(self, spec: ModelSpec, jobs: Mapping[Path, str]) -> None:
        """Makes these jobs' results the current ones. A folder with nothing to choose from gets no store."""
        models = {name: getattr(spec, name) for name in OPTIONS}
        models["loras"] = [astuple(lora) for lora in spec.loras]
        by_source = {digest_of(str(source.resolve()))[:16]: job for source, job in jobs.items()}
        self._unrecorded = Run(models=models, jobs=by_source)
        if self.store.exists() or self.results.keys() - jobs.values():
            self._record()

    def candidates(self, job: str | None) -> Candidates | None:
        file = self._candidates_file(job)
        return parse(Candidates, file.read_bytes(), str(file)) if job and file.is_file() else None

    def keep(self, job: str, candidates: Candidates) -> None:
        self._record()
        write_file(self._candidates_file(job), candidates.model_dump_json().encode())

    def _record(self) -> None:
        if run := self._unrecorded:
            write_file(
                self.store / f"run-{digest_of(run.jobs)[:16]}.json",
                json.dumps(run.model_dump(), default=str).encode(),
            )
        self._unrecorded = None

    def _candidates_file(self, job: str | None) -> Path:
        return self.store / f"candidates-{digest_of(job)[:16]}.json"  # a PNG's text is no safe name


def refined(file: Path) -> Settings | None:
    """The settings of a file whose last step was `refine`. A link may lead anywhere, so it has none."""
    with suppress(InputError):
        if (
            file.is_file()
            and not file.is_symlink()
            and (settings := read_settings(file)).origin.task == "refine"
        ):
            return settings
    return None


def outcome_of(settings: Settings) -> str:
    return settings.outcome or ("repaired" if settings.round else "left alone")


def untagged(file: Path) -> Path:
    return file.with_name(TAG.sub("", file.stem) + file.suffix)
