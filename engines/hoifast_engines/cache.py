"""The engine cache: one folder for each set of facts, which appears whole or not at all."""

import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hoifast_engines.digests import digest_of, file_digest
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
        with _locked(folder.name):
            if entry := find(cache_key):
                return entry
            _remove(folder.name)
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
    for key in _keys():
        _discard(key)
    shutil.rmtree(engines_dir() / ".digests", ignore_errors=True)
    return [entry for entry in before if not entry.folder.exists()]


def _folder(cache_key: CacheKey) -> Path:
    return engines_dir() / digest_of(cache_key)[:24]


def _staging(key: str) -> Path:
    return engines_dir() / ".building" / key


def _keys() -> set[str]:
    return {path.name for pattern in ("[!.]*/", ".building/*") for path in engines_dir().glob(pattern)}


def _lock(key: str) -> FileLock:
    return FileLock(engines_dir() / ".locks" / key)


@contextmanager
def _locked(key: str) -> Iterator[None]:
    lock = _lock(key)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is building the same engine.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _read(folder: Path) -> Entry | None:
    try:
        manifest = folder / MANIFEST
        return Entry(folder, **json.loads(manifest.read_text()), used=manifest.stat().st_mtime)
    except (OSError, ValueError, TypeError):
        return None


def _publish(folder: Path, cache_key: CacheKey, label: str, build: Callable[[Path], None]) -> None:
    staging = _staging(folder.name)
    staging.mkdir(parents=True)
    try:
        build(staging)
        files = {path.name: file_digest(path) for path in staging.iterdir()}
        size = sum(path.stat().st_size for path in staging.iterdir())
        for name in files:
            with (staging / name).open("rb+") as written:
                os.fsync(written.fileno())
        with atomic_write(staging / MANIFEST) as scratch:
            scratch.write_text(
                json.dumps({"cache_key": cache_key, "label": label, "files": files, "size": size})
            )
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove(key: str) -> None:
    for folder in engines_dir() / key, _staging(key):
        shutil.rmtree(folder, ignore_errors=True)


def _discard(key: str) -> None:
    with suppress(Timeout), _lock(key).acquire(blocking=False):
        _remove(key)


def _trim(cap: int, keep: Path) -> None:
    """Drops what killed builds left, then the least recently used entries beyond the cap."""
    for key in _keys():
        with suppress(Timeout), _lock(key).acquire(blocking=False):
            if _read(engines_dir() / key) is None:
                _remove(key)
    present = entries()
    excess = sum(entry.size for entry in present) - cap
    for entry in reversed(present):
        if excess > 0 and entry.size and entry.folder != keep:
            log.info("The engine cache is over its cap, so the %s goes.", entry.cache_key.get("network"))
            _discard(entry.folder.name)
            excess -= entry.size
