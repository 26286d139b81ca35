"""A failure stays with the request that had it."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from hoifast import DeadlineExceeded, NotFinite, Request
from hoifast.cli import main
from hoifast.runtime import executor
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT, gated, load
from tests.support.scenes import FixedDetector


@pytest.fixture
def third_image_overflows(monkeypatch):
    advance, seen = executor.advance, []

    def overflowing(engine, states):
        advance(engine, states)
        seen.extend(state for state in states if all(state is not other for other in seen))
        if len(seen) > 2:
            seen[2].latent.fill_(float("nan"))

    monkeypatch.setattr(executor, "advance", overflowing)
    return seen.clear


def test_a_stream_names_an_image_that_failed_and_can_go_on(pipe, third_image_overflows):
    requests, errors = Request.batch([PROMPT], 5, seed=10, steps=2, rounds=0), []
    results = pipe.generate_many(requests, on_error=errors.append)
    assert [result.seed for result in results] == [10, 11, 13, 14]
    assert [type(error) for error in errors] == [NotFinite]
    assert pixel_gap(results[2].image, pipe.generate(requests[3]).image) <= 1
    third_image_overflows()
    with pytest.raises(NotFinite, match=f"'{PROMPT}' with seed 12 failed"):
        pipe.generate_many(requests)


@pytest.mark.parametrize(
    "command",
    ["generate --rounds 0", "inpaint photo.png --box 9,9,50,50 --adapter none"],
    ids=lambda c: c[:7],
)
def test_a_command_writes_the_other_images(tmp_path, monkeypatch, third_image_overflows, command):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (128, 128)).save("photo.png")
    options = "--model mini --engine torch --device cpu --steps 1 --seed 0 -n 12 -o out"
    result = CliRunner().invoke(main, [*command.split(), PROMPT, *options.split()], catch_exceptions=False)
    assert result.exit_code == 1
    assert {int(path.stem.rpartition("-")[2]) for path in Path("out").iterdir()} == set(range(12)) - {2}
    assert f"'{PROMPT}' with seed 2 failed" in result.stderr
    assert result.stderr.endswith("NaN or infinity in 1 of 12 images\n")


@pytest.mark.parametrize("timeout", [0, None])
def test_a_callback_that_exits_stops_neither_the_pipeline_nor_other_callbacks(pipe, caplog, timeout):
    called = []
    with gated(pipe):
        first = pipe.submit(PROMPT, steps=1, rounds=0, timeout=timeout)
        first.add_done_callback(sys.exit)
        first.add_done_callback(called.append)
        second = pipe.submit(PROMPT, steps=2, rounds=0)
    assert second.result(60).image.size == (64, 64)
    assert isinstance(first.exception(), DeadlineExceeded) == (timeout == 0)
    assert (called, pipe.fault) == ([first], None)
    assert "SystemExit" in caplog.text


def test_a_detector_that_exits_fails_only_its_own_request(tiny_folder):
    def detector(images):
        return sys.exit() if images.shape[-1] == 72 else FixedDetector()(images)

    pipe = load(tiny_folder, detector=detector)
    with gated(pipe):
        failed, other = (pipe.submit(PROMPT, steps=1, rounds=1, width=width) for width in (72, 64))
    assert isinstance(failed.exception(60), SystemExit)
    assert other.result(60).image.size == (64, 64)
