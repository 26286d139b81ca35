"""The ways in besides Python: a server on a loaded pipeline, and a new process."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def client_of(pipeline, task):
    from hoifast.server import create_app  # the other benchmarks run without the server's packages
    from tests.server.support import running

    with running(create_app(pipeline, tasks=[task])) as client:
        client.timeout = None
        yield client


def pictures_in(response):
    return response.raise_for_status().json()["data"]


def peak_resident_bytes():
    """Of this process. `ru_maxrss` would start at its parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def command(*arguments, **options):
    """The paths that it wrote. Its time includes starting Python and loading the model."""
    flags = [f"{'-' if len(name) == 1 else '--'}{name}" for name in options]
    given = [*arguments, *(each for pair in zip(flags, options.values(), strict=True) for each in pair)]
    return subprocess.check_output(
        [sys.executable, "-m", "hoifast", *map(str, given)], text=True
    ).splitlines()
