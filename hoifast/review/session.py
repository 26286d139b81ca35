"""A person's review of a folder. All that it changes is on disk before a call returns."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import ImageChops, ImageStat

from hoifast.errors import InputError
from hoifast.files import write_file
from hoifast.imaging import png
from hoifast.imaging.composite import Composite
from hoifast.imaging.masks import read_mask
from hoifast.imaging.reading import ImageSource, read_photo
from hoifast.repairing.records import NOT_STORED, Region, Repair
from hoifast.review.candidates import Candidates, RegionCandidates
from hoifast.review.folder import RefinedFolder, Run, outcome_of, refined
from hoifast_engines.digests import digest_of, file_digest

ROUNDING = 2  # the levels by which another release of Pillow may lay a patch differently
# Gives the pipeline for a result, from its run, if that is known, its settings and its file.
Load = Callable[[Run | None, png.Settings, Path], Any]


class Review:
    """Callers name a picture by its id in `pictures`, and never by a path."""

    def __init__(self, path: Path, load: Load) -> None:
        self.folder, self._load, self._model_lock = RefinedFolder(path), load, threading.Lock()
        self._listed: dict[str, tuple[Path, str | None, Run | None]] = {}  # with its job's hash

    def pictures(self) -> list[dict[str, Any]]:
        """The current results. The folder is read again, since a run may still be adding to it."""
        folder, entries = RefinedFolder(self.folder.path), []
        for file, run in folder.current().items():
            settings = folder.files[file]
            key = digest_of([file.name, settings.origin.job_hash])[:16]
            self._listed[key] = file, settings.origin.job_hash, run
            name = file.name.encode(errors="replace").decode()
            entries.append(
                {"id": key, "name": name, "outcome": outcome_of(settings), "by_eye": bool(settings.choices)}
            )
        return entries

    def show(self, key: str) -> dict[str, Any]:
        _, settings, candidates, choices = self._read(key)
        shown = candidates.model_dump(exclude={"covered"})
        return {"candidates": shown, "choices": choices, "prompt": settings.request.prompt}

    def choose(self, key: str, choices: Sequence[int]) -> None:
        with self._writing():
            file, settings, candidates, earlier = self._read(key)
            source = candidates.source(result := read_photo(file))
            gaps = ImageChops.difference(candidates.rendered(source, earlier), result)
            if any(most > ROUNDING for _, most in ImageStat.Stat(gaps).extrema):
                raise InputError(
                    f"{file.name} was edited after the repair, and a choice would undo that: "
                    "refine it as a new picture"
                )
            if candidates.cover(source, choices):
                self.folder.keep(str(settings.origin.job_hash), candidates)
            write_file(file, candidates.encoded(source, choices))

    def repaint(self, key: str, region: int | None, mask: ImageSource | None, **options: Any) -> list[str]:
        """Adds candidates to a region, or a region for `mask`, and returns the warnings."""
        file, settings, candidates, choices = self._read(key)
        source = candidates.source(read_photo(file))
        if mask is not None:
            target, region = Region.of_mask(read_mask(mask, source)), None
        elif region is not None and 0 <= region < len(candidates.regions):
            target = candidates.regions[region].marked()
        else:
            raise InputError("paint what should change first")
        seed = (settings.request.seed + 1 + sum(len(each.candidates) for each in candidates.regions)) % 2**63
        options |= {"seed": seed, "method": "resample", "rounds": 1, "boxes": ()}
        request = settings.request.repeating(settings.origin).replace(**options)
        below = choices[:region]  # the painter sees the choices that the new candidates will lie on
        picture = candidates.rendered(source, below + [0] * (len(choices) - len(below)))
        with self._model_lock:
            pipeline = self._load(self._listed[key][2], settings, file)
            result = pipeline.refine(picture, request, regions=[target])
        new = result.repair and RegionCandidates.of(Composite(source), result.repair.attempts[0])
        if not (new and new.candidates):
            raise InputError("the safety checker flagged every repaint: try another prompt")
        self._add(key, region, new)
        return [each for each in result.warnings if each != NOT_STORED]

    def _add(self, key: str, region: int | None, new: RegionCandidates) -> None:
        """The original stays chosen, so the result's pixels do not change."""
        with self._writing():
            file, settings, candidates, _ = self._read(key)
            job = settings.origin.job_hash or file_digest(file)[:16]
            has_lost_candidates = settings.choices and not candidates.regions
            if has_lost_candidates or not settings.origin.job_hash:
                write_file(file, png.revised(read_photo(file), job_hash=job, choices=()))
            for each in new.candidates:
                each.verdict = "suggested" if each.verdict == "chosen" else each.verdict
            if region is None:
                candidates.regions.append(new.model_copy(update={"chosen": 0}))
            else:
                candidates.regions[region].candidates += new.candidates
            self.folder.keep(job, candidates)

    def _read(self, key: str) -> tuple[Path, png.Settings, Candidates, list[int]]:
        file, job, _ = self._listed.get(key, (None, None, None))
        if not file or not (settings := refined(file)) or job not in (None, settings.origin.job_hash):
            raise InputError("that picture is no longer in the folder: reload the page")
        if candidates := self.folder.candidates(settings.origin.job_hash):
            return file, settings, candidates, candidates.completed(settings.choices)
        return file, settings, Candidates.of(Repair(Composite(read_photo(file)))), []

    def _writing(self) -> FileLock:
        return FileLock(self.folder.store / "lock")
