"""Peak memory with large photos, on `mini`, whose own weights and activations count for little.

The subject fills the frame, so each crop covers most of the photo, which is the worst case.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from PIL import Image

from hoifast import Pipeline
from hoifast.cli import main
from tests.benchmarks.interfaces import client_of, peak_resident_bytes, pictures_in
from tests.benchmarks.timing import TIMED, measure
from tests.server.support import REFINEMENTS
from tools.mini.render.defects import spoil

pytestmark = [TIMED, pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")]

LIMIT_GB = 2.5
SCENE = spoil(0).scene
PROMPT = SCENE.interaction.captions[0]


def peak_gigabytes(work, *arguments):
    work(*arguments)
    return peak_resident_bytes() / 1e9


def run_command(photo, command, options):
    usual = "--model", "mini", "--device", "cpu", "--engine", "torch", "-o", str(photo.parent)
    main([command, str(photo), PROMPT, *usual, *options.split()], standalone_mode=False)


def send_eight(photo):
    def send(seed):
        return pictures_in(client.upload(REFINEMENTS, image=photo.read_bytes(), prompt=PROMPT, seed=seed))

    pipeline = Pipeline.load("mini", device="cpu", engine="torch")
    with client_of(pipeline, "refine") as client, ThreadPoolExecutor(8) as threads:
        assert all(answer["rounds"][1]["attempts"] for (answer,) in threads.map(send, range(8)))


def check_peak(benchmark, job, case, *call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        peak = measure(benchmark, job, case, lambda: child.submit(peak_gigabytes, *call).result(), repeats=1)
    benchmark.extra_info["note"] = f"{case} peaks at {peak:.2f} GB, with a target of {LIMIT_GB} GB"
    assert peak < LIMIT_GB


def write_photo(folder, side):
    Image.fromarray(SCENE.image).resize((side, side)).save(path := folder / "photo.jpg")
    return path


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("refine", "--keep-all"),
        ("refine", "--method pibg --steps 4 --min-gain -1"),
        ("inpaint", "--box 500,500,9500,9500 --adapter none --steps 4"),
    ],
)
def test_a_photo_of_100_megapixels(benchmark, tmp_path, command, options):
    photo = write_photo(tmp_path, 10_000)
    check_peak(benchmark, "100 megapixels", f"{command} {options}", run_command, photo, command, options)


def test_eight_requests_of_12_megapixels(benchmark, tmp_path):
    check_peak(benchmark, "8 refinements of 12 megapixels", "http", send_eight, write_photo(tmp_path, 3464))
