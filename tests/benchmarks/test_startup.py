"""What only a new process can show: the wait for its first output, and its memory."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
from PIL import Image

from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import ON_GPU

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


def first_image(workload, root, caches, path):
    """The process, once it has written the image, and its engine."""
    folders = {name: str(caches / name) for name in ("HOIFAST_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    command = [sys.executable, "-m", "tests.benchmarks.first_image"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, **pipes, cwd=root, env=os.environ | folders)
    with process.stdin:
        pickle.dump((workload, path), process.stdin)
    return process, process.stdout.readline().decode().strip()


def peaks_of(process):
    with process:
        peaks = [int(line) for line in process.stdout]
    assert process.returncode == 0
    return peaks


@pytest.mark.parametrize("state", ["cold", "warm"])
def test_first_image(benchmark, contenders, workload, caches, pytestconfig, tmp_path, state):
    contenders.unload()
    run = partial(first_image, workload, pytestconfig.rootpath, caches, tmp_path / "first.png")
    if state == "warm" and not any(caches.iterdir()):
        peaks_of(run()[0])
    process, engine = measure(benchmark, "start-up", f"first image, {state}", run, repeats=1)
    peaks = peaks_of(process)
    assert engine == ("triton" if ON_GPU else "openvino" if workload.full else "torch")
    with Image.open(tmp_path / "first.png") as image:
        assert image.size == (workload.size,) * 2
    benchmark.extra_info["peak_bytes"] = dict(zip(("first image", "second image"), peaks, strict=False))


@pytest.mark.gpu
def test_first_sdxl_image(benchmark, contenders, workload, pytestconfig, tmp_path):
    contenders.unload()
    sdxl = replace(workload, checkpoint=contenders.checkpoint("sdxl"))
    run = partial(first_image, sdxl, pytestconfig.rootpath, tmp_path, tmp_path / "first.png")
    process, _ = measure(benchmark, "start-up", "first SDXL image, cold", run, repeats=1)
    benchmark.extra_info["peak_bytes"] = {"SDXL image": max(peaks_of(process))}
