"""Names for content: of files, of a model's weights, and of everything else that an engine depends on."""

import hashlib
import json
import os
import platform
import re
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import hoifast_kernels
from hoifast_engines.storage import atomic_write, engines_dir

LIBRARIES = ("hoifast", "torch", "triton", "diffusers", "onnx", "onnxscript")
_SHA256 = re.compile("[0-9a-f]{64}")


def digest_of(cache_key: Any) -> str:
    return hashlib.sha256(json.dumps(cache_key, sort_keys=True).encode()).hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    """Every write moves the change time, and unlike the modification time no program can set it back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256, which is remembered for as long as the file stays untouched."""
    if os.name == "nt":  # there `st_ctime` is the time of creation
        return _hash(path)
    stamp = _stamp(path)
    memo = engines_dir() / ".digests" / digest_of(stamp)
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(remembered := memo.read_text()):  # a damaged one is made again
            return remembered
    # Two writes in one tick of the file system's clock have one stamp, so let that tick end first.
    changed = stamp[-1]
    tick = 0.02 if changed % 10**9 else 2.0
    time.sleep(min(tick, max(0, changed / 1e9 + tick - time.time())))
    digest = _hash(path)
    if _stamp(path) == stamp:
        with suppress(OSError), atomic_write(memo) as scratch:  # a read-only cache only costs time
            scratch.write_text(digest)
    return digest


def forget_digests() -> None:
    """Deletes what `file_digest` remembered: files with a digest for both name and content."""
    for memo in engines_dir().glob(".digests/*"):
        with suppress(OSError, ValueError):
            if _SHA256.fullmatch(memo.name) and _SHA256.fullmatch(memo.read_text()):
                memo.unlink()


class Weights:
    """What a network is made from: groups of files, each with its scale. Make it before they are read."""

    def __init__(self, label: str = "", parts: Iterable[tuple[Sequence[Path], float]] = ()) -> None:
        self.label, self._parts = label, list(parts)
        self._stamps = {file: _stamp(file) for files, _ in self._parts for file in files}

    @cached_property
    def digest(self) -> str:
        """With no files, or ones that have changed since, the content is unknown and matches nothing."""
        with suppress(FileNotFoundError):
            content = [([file_digest(file) for file in files], scale) for files, scale in self._parts]
            if content and all(_stamp(file) == stamp for file, stamp in self._stamps.items()):
                return digest_of(content)
        return uuid.uuid4().hex


def version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def source_digest(folders: Iterable[Path]) -> str:
    files = [path for folder in folders for path in sorted(folder.rglob("*"))]
    return digest_of([_hash(path) for path in files if path.suffix in (".py", ".so", ".pyd")])


@cache
def software() -> dict[str, str]:
    """The networks' and kernels' own code, and the libraries that make and run them."""
    code = source_digest([Path(__file__).parent, Path(hoifast_kernels.__file__).parent])
    return {"code": code, "system": platform.system(), **{name: version(name) for name in LIBRARIES}}
