"""What only a new process can show: the wait for its first output, and its GPU memory."""

import os
import pickle
import subprocess
import sys

import pytest
from PIL import Image

from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import DEFAULT_ENGINE

pytestmark = TIMED


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Stands in for the caches of hoifast, Triton and the CUDA driver. The cold run fills it."""
    return tmp_path_factory.mktemp("caches")


def test_help(benchmark):
    def run():
        return subprocess.check_output([sys.executable, "-m", "hoifast", "--help"], text=True)

    run()
    assert "generate" in measure(benchmark, "start-up", "--help", run, repeats=5)


@pytest.mark.usefixtures("whole_images")
@pytest.mark.parametrize("state", ["cold", "warm"])
def test_first_image(benchmark, workload, caches, pytestconfig, tmp_path, state):
    path, used = tmp_path / "first.png", caches / "used"
    folders = {name: str(caches / name) for name in ("HOIFAST_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}

    def start():
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.benchmarks.first_image"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=pytestconfig.rootpath,
            env=os.environ | folders,
        )
        with process.stdin:
            pickle.dump((workload, path), process.stdin)
        used.touch()
        return process, process.stdout.readline().decode().strip()

    def finish(process, engine):
        with process:
            peaks = [int(line) for line in process.stdout]
        assert (process.returncode, engine) == (0, DEFAULT_ENGINE)
        return peaks

    if state == "warm" and not used.exists():
        finish(*start())
    assert used.exists() == (state == "warm")
    peaks = finish(*measure(benchmark, "start-up", f"first image, {state}", start, repeats=1))
    with Image.open(path) as image:
        assert image.size == (workload.size,) * 2
    if peaks:
        benchmark.extra_info["peak_bytes"] = dict(zip(("first image", "second image"), peaks, strict=True))
