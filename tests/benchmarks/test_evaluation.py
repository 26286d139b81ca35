"""How `hoifast evaluate` grows with the images. The models are cheap, so that its own costs show."""

import json
import os
import subprocess
import sys

import pytest

from tests.benchmarks.timing import TIMED, measure
from tests.evaluation.helpers import write_clip, write_dino, write_scenes
from tools.mini.render.interactions import INTERACTIONS

pytestmark = [TIMED, pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")]

# A child's `ru_maxrss` starts at its parent's, but VmHWM is its own.
RUN = """
import re, sys, time
from hoifast.cli import main
main(sys.argv[1:], standalone_mode=False)
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
CATEGORIES = INTERACTIONS[:5]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    real = write_scenes(folder / "real", CATEGORIES, range(10_000, 10_020))
    models = (
        "--model",
        "mini",
        "--clip",
        write_clip(folder / "clip"),
        "--dino",
        write_dino(folder / "dino", 384),
    )
    return "--real", real, *models, "--device", "cpu"


@pytest.mark.parametrize("images", [500, 5000])
def test_evaluate(benchmark, options, tmp_path, images):
    folder = write_scenes(tmp_path / "scenes", CATEGORIES, range(images // len(CATEGORIES)))
    command = [sys.executable, "-c", RUN, "evaluate", folder, *options, "-o", tmp_path / "report"]

    def run():
        printed = subprocess.check_output(
            command, env=os.environ | {"HOIFAST_CACHE": str(tmp_path)}, text=True
        )
        seconds, kibibytes = map(float, printed.split()[-2:])
        return f"{seconds:.1f} CPU s and {kibibytes * 1024 / 1e6:.0f} MB at the peak"

    first = measure(benchmark, "evaluate", f"{images:,} images", run, repeats=1)
    benchmark.extra_info["note"] = f"{first}; from the cache, {run()}"
    split = json.loads((tmp_path / "report" / "metrics.json").read_text())["splits"]["all"]
    assert split["images"]["scenes"] == images
    assert {"pdd_body_kl", "r_top1", "fd_dino"} <= set(split["scores"]["scenes"])
