"""The engine cache: one folder for each key, which appears whole or not at all.

The cache may share its folder with other programs' files, so nothing is deleted for where it lies. An entry
is hoifast's if its name is the digest of the key in its manifest.
"""

import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hoifast_engines.digests import digest_of, file_digest, forget_digests
from hoifast_engines.errors import EngineError
from hoifast_engines.storage import atomic_write, engines_dir

log = logging.getLogger(__name__)

CacheKey = dict[str, Any]  # JSON: all that an entry's content depends on
MANIFEST = "entry.json"
DEFAULT_GB = 20


@dataclass(frozen=True)
class Entry:
    folder: Path
    cache_key: CacheKey
    label: str  # the model's name when this was built
    files: dict[str, str]  # their digests
    size: int
    used: float

    def recall(self, name: str) -> Any:
        """What `remember` was given, or None."""
        try:
            return json.loads((self.folder / f"{name}.json").read_text())
        except (OSError, ValueError):
            return None

    def remember(self, name: str, value: Any) -> None:
        with suppress(OSError), atomic_write(self.folder / f"{name}.json") as scratch:  # else found anew
            scratch.write_text(json.dumps(value))


def limit() -> int:
    """The cap, in bytes."""
    text = os.environ.get("HOIFAST_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise EngineError(f"HOIFAST_CACHE_GB is {text!r}: set it to a number of gigabytes, such as {DEFAULT_GB}")


def entries() -> list[Entry]:
    """The most recently used comes first."""
    found = filter(None, map(_read, engines_dir().glob("[!.]*")))
    return sorted(found, key=lambda entry: -entry.used)


def find(cache_key: CacheKey) -> Entry | None:
    """The entry, if its files are as they were built. That counts as a use."""
    entry = _read(_folder(cache_key))
    try:
        if entry is None or any(file_digest(entry.folder / name) != sha for name, sha in entry.files.items()):
            return None
    except FileNotFoundError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(entry.folder / MANIFEST)
    return entry


def obtain(cache_key: CacheKey, label: str, build: Callable[[Path], None] = lambda folder: None) -> Entry:
    """Finds the entry, or has `build` fill a folder for it. Of several processes, only one builds."""
    if entry := find(cache_key):
        return entry
    folder, cap = _folder(cache_key), limit()
    try:
        with _locked(folder):
            if entry := find(cache_key):
                return entry
            _remove(folder)
            _publish(folder, cache_key, label, build)
            entry = _read(folder)
            _trim(cap, keep=folder)
    except OSError as error:
        raise EngineError(
            f"the engine cache {engines_dir()} cannot be written ({error.strerror or error}): "
            "make room with `hoifast engines clear`, or set HOIFAST_CACHE to another folder"
        ) from error
    assert entry is not None
    return entry


def clear() -> list[Entry]:
    """Removes, and returns, all that is not being built just now."""
    before = entries()
    _sweep()
    for entry in before:
        _discard(entry.folder)
    forget_digests()
    return [entry for entry in before if not entry.folder.exists()]


def _folder(cache_key: CacheKey) -> Path:
    return engines_dir() / digest_of(cache_key)[:24]


def _staging(folder: Path) -> Path:
    return engines_dir() / ".building" / folder.name


def _lock(folder: Path) -> FileLock:
    return FileLock(engines_dir() / ".locks" / folder.name)


def _locked(folder: Path) -> AbstractContextManager[object]:
    lock = _lock(folder)
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is building the same engine.")
        return lock.acquire()


def _read(folder: Path) -> Entry | None:
    try:
        manifest = folder / MANIFEST
        stored = json.loads(manifest.read_text())
        used = manifest.stat().st_mtime
        entry = Entry(folder, stored["facts"], stored["label"], stored["files"], stored["size"], used)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return entry if folder == _folder(entry.cache_key) else None


def _publish(folder: Path, cache_key: CacheKey, label: str, build: Callable[[Path], None]) -> None:
    staging = _staging(folder)
    staging.mkdir(parents=True)
    try:
        build(staging)
        files = {path.name: file_digest(path) for path in staging.iterdir()}
        size = sum(path.stat().st_size for path in staging.iterdir())
        for name in files:
            with (staging / name).open("rb+") as written:
                os.fsync(written.fileno())
        with atomic_write(staging / MANIFEST) as scratch:
            scratch.write_text(json.dumps({"facts": cache_key, "label": label, "files": files, "size": size}))
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove(folder: Path) -> None:
    """It is moved aside first, so that a kill leaves no part of it that has lost its manifest."""
    staging = _staging(folder)
    shutil.rmtree(staging, ignore_errors=True)
    if folder.is_symlink():  # someone moved the entry to another disk, and that copy is theirs
        folder.unlink()
    elif folder.exists():
        staging.parent.mkdir(exist_ok=True)
        shutil.rmtree(folder.rename(staging), ignore_errors=True)


def _discard(folder: Path) -> None:
    with suppress(OSError), _lock(folder).acquire(blocking=False):  # `Timeout` is one: it is being built
        _remove(folder)


def _sweep() -> None:
    """Drops what killed builds left: a staging folder with a digest for its name, and that name's lock."""
    for staging in engines_dir().glob(".building/*"):
        lock = _lock(staging)
        if re.fullmatch("[0-9a-f]{24}", staging.name) and Path(lock.lock_file).exists():
            with suppress(OSError), lock.acquire(blocking=False):
                shutil.rmtree(staging)


def _trim(cap: int, keep: Path) -> None:
    """Drops what killed builds left, then the least recently used entries beyond the cap."""
    _sweep()
    present = entries()
    excess = sum(entry.size for entry in present) - cap
    for entry in reversed(present):
        if excess > 0 and entry.size and entry.folder != keep:
            log.info("The engine cache is over its cap, so the %s goes.", entry.cache_key.get("network"))
            _discard(entry.folder)
            excess -= entry.size
