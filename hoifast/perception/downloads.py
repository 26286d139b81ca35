"""Fetches a default model once."""

from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from hoifast.errors import HoifastError, Option
from hoifast.loading import offline
from hoifast_engines.storage import atomic_write

TIMEOUT = 30  # seconds of silence from the server


def fetch_once(urls: Sequence[str], path: Path, unpack: Callable[[bytes], bytes], *, option: str) -> Path:
    """Makes sure that `path` holds `unpack(download)`, from the first of `urls` that gives a sound one.

    `unpack` raises ValueError at a damaged download. Through `option` the user can supply the file instead.
    """
    if folder := offline.models_dir():
        path = folder / "perception" / path.name
    if path.is_file():  # before the lock, so that a read-only cache works
        return path
    offline.check_may_download(path.name)
    failures = []
    for url in urls:
        try:
            with FileLock(f"{path}.lock"):
                if not path.is_file():
                    with urlopen(url, timeout=TIMEOUT) as response:
                        content = unpack(response.read())
                    with atomic_write(path) as scratch:
                        scratch.write_bytes(content)
            return path
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"{url} ({error})")
    remedy = "Try again, or fetch the model and give it as ", Option(option), "."
    raise HoifastError(f"Could not download {' or '.join(failures)}. ", *remedy)
