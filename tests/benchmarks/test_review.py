"""From a key in `hoifast review` to the frame that shows another picture, in headless Chromium."""

import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hoifast import read_settings
from hoifast.imaging import png
from hoifast.imaging.reading import read_photo
from hoifast.review.folder import RefinedFolder
from tests.benchmarks.timing import TIMED, measure
from tests.review.test_review import reviewing
from tests.support.browser import page as page
from tests.support.stand_in import StandIn, refine

pytestmark = TIMED
GO = """async (step) => {
  const list = document.getElementById("pictures"), review = document.getElementById("review");
  const before = list.selectedIndex;
  const key = new KeyboardEvent("keydown", { key: "ArrowRight", bubbles: true });
  if (step === 1) document.body.dispatchEvent(key);
  else (list.selectedIndex += step), list.dispatchEvent(new Event("change"));
  do await new Promise(requestAnimationFrame); while (review.ariaBusy === "true");
  for (const _ of ["the tiles are drawn", "and shown"]) await new Promise(requestAnimationFrame);
  if (list.selectedIndex !== before + step || review.hidden) throw new Error("no other picture is shown");
}"""


@pytest.mark.parametrize(("count", "size"), [(2000, (192, 192)), (12, (4032, 3024))], ids=["2000", "12MP"])
def test_next_picture(benchmark, page, tmp_path, monkeypatch, count, size):
    """The pictures are copies of one, with two regions of four candidates."""
    pipeline, rng = StandIn(size=512), np.random.default_rng(0)
    monkeypatch.setattr("hoifast.cli.refine_run.load_pipeline", pipeline.load)
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    smooth = Image.fromarray(rng.integers(16, 240, (48, 64, 3), np.uint8)).resize(size)
    Image.fromarray(smooth + rng.integers(8, size=(*size[::-1], 1), dtype=np.uint8)).save("in/a.jpg")
    refine("in", "-o", "out")
    folder, result = RefinedFolder(Path("out")), read_photo("out/a-refined.png")
    candidates = folder._candidates_file(read_settings(result).origin.job_hash)
    for job in map(str, range(1, count)):
        Path(f"out/{job}.png").write_bytes(png.revised(result, job_hash=job))
        folder._candidates_file(job).hardlink_to(candidates)

    def after_a_look():
        time.sleep(0.5)
        return (next(steps),)

    with reviewing(pipeline) as (client, _):
        page.goto(client.url)
        page.wait_for_selector(".region")
        steps = cycle([1] * 11 + [-11])  # the median is of a step; the longest may be the jump back
        job = "review of {} at {}x{}".format(count, *size)
        measure(benchmark, job, "http", lambda step: page.evaluate(GO, step), repeats=24, given=after_a_look)
        assert page.locator(".tiles button").count() == 10
