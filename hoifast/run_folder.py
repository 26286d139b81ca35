"""The output folder of a long job: one writer at a time, and nothing touched that hoifast did not make."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import filelock

from hoifast.errors import InputError, Option, check_version
from hoifast.files import load_json, write_file

LOCK = ".hoifast.lock"
_SCRATCH = f".{'[0-9a-f]' * 32}.part"  # the names that `atomic_write` and `scratch_folder` use

Json = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """A kind of run folder. Its manifest, a JSON object with a `format` and a `version`, marks it as ours."""

    manifest: str  # the file's name
    format: str
    version: int  # the latest that this release reads, and the one that it writes
    outputs: tuple[str, ...] = ("[!.]*",)  # globs; a match in a folder with no manifest is not ours
    subfolders: tuple[str, ...] = ()  # globs of the folders below it that a run writes to


@dataclass(frozen=True)
class RunFolder:
    path: Path
    layout: Layout | None = None  # None: it has no manifest, and its job knows its own files
    option: str = "output"  # the option that named it
    is_new: bool = False  # whether `numbered` has just made it

    @classmethod
    def numbered(cls, path: Path, layout: Layout) -> Self:
        """Makes the first free one of PATH, PATH-2, PATH-3 and so on. Two runs never get the same one."""
        for number in count(1):
            folder = path.with_name(f"{path.name}-{number}") if number > 1 else path
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        return cls(folder, layout, is_new=True)

    def read(self) -> Json | None:
        """The manifest, or None if the folder has none of this format. A later version is refused."""
        if not self.layout or not (path := self.path / self.layout.manifest).is_file():
            return None
        manifest = load_json(path)
        if not isinstance(manifest, dict) or manifest.get("format") != self.layout.format:
            return None
        version = manifest.get("version")
        check_version(version, self.layout.version, str(self.path))
        if version not in range(1, self.layout.version + 1):
            raise self.refusal(f"{path} is damaged", "restore it")
        return manifest

    def write(self, manifest: Mapping[str, Any]) -> None:
        assert self.layout
        stamped = {"format": self.layout.format, "version": self.layout.version, **manifest}
        write_file(self.path / self.layout.manifest, f"{json.dumps(stamped, indent=2)}\n".encode())

    def check(self) -> Json | None:
        """Like `read`, but it refuses a folder in which a run would replace someone else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise self.refusal(f"{self.path} is a file")
        manifest = self.read()
        if self.layout and manifest is None:
            for pattern in self.layout.manifest, *self.layout.outputs:
                if found := min(self.path.glob(pattern), default=None):
                    cause = f"{self.path} holds files that this command did not make, such as {found.name}"
                    raise self.refusal(cause)
        return manifest

    def check_settings(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Refuses to continue a run with other settings. Both are given as they would be in JSON."""
        changes = [
            f"{name.replace('_', '-')} was {stored.get(name)!r:.100}, and is now {wanted.get(name)!r:.100}"
            for name in {**stored, **wanted}
            if stored.get(name) != wanted.get(name)
        ]
        if changes:
            cause = f"{self.path} was made with other settings ({'; '.join(changes[:8])})"
            raise self.refusal(cause, "repeat its settings to continue it")

    @contextmanager
    def claim(self, check: Callable[[Json | None], object] = lambda _: None) -> Iterator[Json | None]:
        """Keeps other runs out until the block ends or the process dies, and yields the stored manifest.

        `check` takes that manifest, and raises if the run may not continue it. A refused folder is left as
        it was. An accepted one loses a killed run's scratch files. A new one that stays empty is removed.
        """
        check(self.check())
        is_new = self.is_new or not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise self.refusal(f"another run is writing to {self.path}", "wait for it") from None
        with lock:
            check(manifest := self.check())  # another run may have come and gone in between
            self._remove_scratch_files()
            try:
                yield manifest
            finally:
                with suppress(OSError):
                    if is_new and [path.name for path in self.path.iterdir()] == [LOCK]:
                        shutil.rmtree(self.path)

    def refusal(self, cause: str, *remedy: str | Option) -> InputError:
        """Every refusal also offers the remedy that always works: another folder."""
        remedies = *remedy, ", or give " if remedy else "give ", Option(self.option), " a new folder"
        return InputError(f"{cause}: ", *remedies, field=self.option)

    def _remove_scratch_files(self) -> None:
        subfolders = self.layout.subfolders if self.layout else ()
        for pattern in _SCRATCH, *(f"{folder}/{_SCRATCH}" for folder in subfolders):
            for scratch in list(self.path.glob(pattern)):
                if scratch.is_dir():
                    shutil.rmtree(scratch)
                else:
                    scratch.unlink()


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in a run folder. If the process is killed, the next run removes it."""
    folder = parent / f".{uuid.uuid4().hex}.part"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
