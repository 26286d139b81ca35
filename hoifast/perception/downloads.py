"""Fetches a default model once."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from hoifast.errors import HoifastError
from hoifast_engines.storage import atomic_write

TIMEOUT = 30  # seconds of silence from the server


def fetch_once(url: str, path: Path, unpack: Callable[[bytes], bytes], *, option: str) -> Path:
    """Makes sure that `path` holds `unpack(download)`. `unpack` raises ValueError at a damaged download.

    `option` is the command-line option through which the user can supply the file instead.
    """
    if path.is_file():  # before the lock, so that a read-only cache works
        return path
    try:
        with FileLock(f"{path}.lock"):
            if not path.is_file():
                with urlopen(url, timeout=TIMEOUT) as response:
                    content = unpack(response.read())
                with atomic_write(path) as scratch:
                    scratch.write_bytes(content)
    except (OSError, HTTPException, ValueError) as error:
        raise HoifastError(
            f"Could not download {url} ({error}). Try again, or fetch the model and pass {option} FILE."
        ) from error
    return path
