"""Where hoifast keeps what it can fetch or build again, and how it writes any file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from hoifast_engines.errors import EngineError


def cache_dir() -> Path:
    """A leading `~` is expanded here, because .env files, systemd and Docker leave it as it is."""
    given = os.environ.get("HOIFAST_CACHE") or platformdirs.user_cache_dir("hoifast")
    try:
        return Path(given).expanduser().absolute()
    except RuntimeError:
        raise EngineError(
            f"there is no home folder for {given!r}: set HOIFAST_CACHE to a full path"
        ) from None


def engines_dir() -> Path:
    return cache_dir() / "engines"


@contextmanager
def atomic_write(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yields a scratch path to write. Its content appears at `path` whole, or not at all.

    With `replace=False`, a `path` that is taken by then raises `FileExistsError`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if not replace:
            path.touch(exist_ok=False)  # claims the name; unlike a hard link, on every file system
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
