"""Names and writes a command's files."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from PIL import Image

from hoifast.errors import InputError
from hoifast.files import write_file
from hoifast.imaging import png
from hoifast.request import MAX_ROUNDS
from hoifast.result import Result
from hoifast.review.folder import refined
from hoifast_engines.digests import digest_of

LONGEST_STEM = 210  # bytes


def slug(prompt: str) -> str:
    """Letters and digits only, so a prompt can name neither a folder nor an option. Names hold 255 bytes."""
    return "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:50].strip("-") or "image"


def short_stem(stem: str) -> str:
    """`stem`, or if its files' names would not fit in 255 bytes, its start and a digest of all of it."""
    if len(whole := os.fsencode(stem)) <= LONGEST_STEM:
        return stem
    return f"{whole[: LONGEST_STEM - 9].decode(errors='ignore')}-{digest_of(stem)[:8]}"


def check_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write into {nearest}: give -o a folder that you can write to")


class Output:
    """A file that the user named is replaced, unless it is an input. No other file ever is."""

    def __init__(
        self, output: str, *, images: int, keep_all: bool, explain: bool, inputs: Iterable[str | Path | None]
    ) -> None:
        path = Path(output).expanduser()
        self.keep_all, self.explain = keep_all, explain
        is_folder = output.endswith(("/", os.sep)) or path.is_dir()
        is_file = not is_folder and (path.exists() or path.suffix.lower() in Image.registered_extensions())
        self.folder = path.parent if is_file else path
        self.file = path if is_file else None
        self.named = is_file and images == 1
        if is_file:
            png.check_name(path)
        existing = [given for name in inputs if name and (given := Path(name).expanduser()).exists()]
        for target in self.files(path, MAX_ROUNDS) if self.named else []:
            if target.exists() and any(target.samefile(given) for given in existing):
                raise InputError(f"{target} is an input, and would be overwritten: give -o another name")
        check_writable(self.folder)

    def files(self, path: Path, last_round: int) -> list[Path]:
        """Those of the result at `path`."""
        rounds = [f".round{index}" for index in range(last_round + 1) if self.keep_all]
        return [_tagged(path, tag) for tag in ("", *rounds, *[".explain"] * self.explain)]

    def write(
        self,
        result: Result,
        stem: str,
        suffix: str,
        begun: Path | None = None,
        first: Callable[[], object] = tuple,
    ) -> dict[str, Any]:
        """Returns the result's JSON, with its paths. Unless the user named it, it is `stem`-`suffix`.png.

        If an earlier run of the same job has `begun` its files, only those that are missing are written.
        `first` is called before the result's own file is.
        """
        record: dict[str, Any] = {"path": None, **result.to_json()}
        rounds = record.get("rounds", [])
        for entry in rounds:
            entry["path"] = None
        if result.flagged:
            return record
        job, content = result.origin.job_hash, result.to_png()
        stem = f"{self.file.stem if self.file else stem}-{suffix}"
        names = (
            self.folder / (f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in count(1)
        )
        for path in chain(filter(None, [self.file if self.named else begun]), names):
            if self.named or all(_is_free(file, job) for file in self.files(path, len(rounds) - 1)):
                if not path.exists():
                    first()
                with suppress(FileExistsError):  # another process took the name just now
                    self._put(path, content, job)
                    break
        record["path"] = str(path)
        if self.explain:
            record["explain_path"] = str(target := _tagged(path, ".explain"))
            self._put(target, png.encode(result.explain(), png.read_settings(content) if job else None), job)
        for index, entry in reversed(list(enumerate(rounds))):  # so round 0 shows that the others are there
            if self.keep_all and not entry["flagged"]:
                entry["path"] = str(target := _tagged(path, f".round{index}"))
                self._put(target, result.to_png(round=index), job)
        return record

    def _put(self, path: Path, content: bytes, job: str | None) -> None:
        try:
            write_file(path, content, replace=self.named)
        except FileExistsError:
            if not _is_free(path, job):
                raise


def _is_free(path: Path, job: str | None) -> bool:
    """Whether there is no such file, or only the one that this job would write."""
    if not os.path.lexists(path):
        return True
    if job and not path.lstat().st_size:  # another run has claimed the name, and is about to fill it
        time.sleep(0.2)
    return bool(job and (settings := refined(path)) and settings.origin.job_hash == job)


def _tagged(path: Path, tag: str) -> Path:
    return path.with_stem(path.stem + tag)
