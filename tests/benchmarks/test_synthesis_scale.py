"""`hoifast synthesize` as its input grows: the time to plan, and its memory at ten times the count."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from hoifast.data.hico import read_hico, to_fredzzhang
from tests.benchmarks.timing import TIMED, measure
from tests.support.checkpoints import SHARED, needs_shared
from tests.synthesis.stand_ins import write_source
from tools.mini.long_tail import write_long_tail

pytestmark = TIMED
# A child's `ru_maxrss` starts at its parent's, so it reads its own peak. That needs Linux.
PEAK = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read()));"
PROGRAMS = {
    "mini": "from hoifast.cli import main; s, out, count = sys.argv[1:];"
    "main(['synthesize', '--annotations', f'{s}/trainval_hico.json', '--images', f'{s}/images', '-o', out,"
    "'--count', count, '--model', 'mini', '--device', 'cpu', '--steps', '4'])",
    "stand-in": "from pathlib import Path; from tests.synthesis.stand_ins import run;"
    "run(*map(Path, sys.argv[1:3]), int(sys.argv[3]), batch_size=8, max_per_source=0)",
}


@needs_shared
@pytest.mark.parametrize("copies", [1, 4])
def test_planning(benchmark, tmp_path, copies):
    """The whole command. Four copies of HICO-DET's test set are as many images as its training set."""
    images = read_hico(path := SHARED / "hicodet/instances_test2015.json")
    if copies > 1:
        images = [replace(image, name=f"{copy}-{image.name}") for copy in range(copies) for image in images]
        (path := tmp_path / "copies.json").write_text(json.dumps(to_fredzzhang(images)))
    command = [sys.executable, "-m", "hoifast", "synthesize", "--annotations", path, "--dry-run", "--json"]
    command += ["--count", "77000"]
    case = f"{len(images):,} images"
    plan = measure(
        benchmark, "synthesize --dry-run", case, lambda: subprocess.check_output(command), repeats=3
    )
    assert len(json.loads(plan)["categories"]) == 511


@pytest.mark.parametrize(("painter", "count"), [("mini", 100), ("stand-in", 1000)])
def test_memory(benchmark, pytestconfig, tmp_path, painter, count):
    """With mini everything runs. With a painter of boxes, torch's bulk hides no growth."""
    source = tmp_path / "source"
    (write_long_tail if painter == "mini" else write_source)(source)

    def peak(count):
        output = tmp_path / str(count)
        command = [sys.executable, "-c", PEAK + PROGRAMS[painter], source, output, str(count)]
        status = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
        assert len(read_hico(output / "annotations/trainval_hico.json")) == count
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024

    few = peak(count)
    many = measure(benchmark, "synthesize memory", painter, lambda: peak(10 * count), repeats=1)
    note = f"peak {few / 1e6:,.0f} MB for {count:,} images, and {many / 1e6:,.0f} MB for {10 * count:,}"
    benchmark.extra_info["note"] = note
    assert many < 1.1 * few, note
