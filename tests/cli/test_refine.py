"""`hoifast refine` of a folder, on `mini`."""

import json
from itertools import islice
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hoifast import read_settings
from hoifast.cli import main
from tools.mini.render.trials import damaged

TRIALS = list(islice(damaged(20_000), 2))


def refine(*arguments, code=0):
    options = ["--model", "mini", "--device", "cpu", "--steps", "2", "--candidates", "2", "--rounds", "1"]
    result = CliRunner().invoke(main, ["refine", *arguments, *options], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """Two that share a stem, one of them with A1111's recipe, and a file that is no picture."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    (recipe := PngInfo()).add_text(
        "parameters", "a person holding an umbrella\nSteps: 20, Sampler: Euler, Seed: 1"
    )
    Image.fromarray(TRIALS[0].image).save("in/a.png", pnginfo=recipe)
    Image.fromarray(TRIALS[1].twin).resize((200, 200)).save("in/a.JPG", quality=95)
    Path("in/notes.txt").write_text("no picture")


def test_each_picture_gets_its_own_prompt_result_and_summary():
    result = refine("in", "-o", "out", "--json", "--explain")
    sound, broken = map(json.loads, result.stdout.splitlines())
    assert (sound["path"], sound["summary"]) == ("out/a-jpg-refined.png", "unchanged")
    assert sound["prompt"] == "a photo of a person with a sports ball"
    assert (broken["path"], broken["prompt"]) == ("out/a-png-refined.png", "a person holding an umbrella")
    assert broken["changed"] and f"): {broken['summary']}." in result.stderr
    assert Image.open(broken["explain_path"]).tobytes() != Image.open(sound["explain_path"]).tobytes()
    parameters = Image.open(sound["path"]).text["parameters"]
    assert "Steps: 2, Sampler: DPM++ 2M, CFG scale: 4.0," in parameters
    assert result.stderr.count("Running mini") == 1


def test_only_what_is_done_from_the_same_picture_and_options_is_skipped():
    assert len(refine("in", "-o", "in").stdout.split()) == 2
    again = refine("in", "-o", "in")
    assert again.stdout == "" and "2 of 2 pictures are done" in again.stderr and "Running" not in again.stderr
    Image.fromarray(TRIALS[0].twin).save("in/a.png")
    assert refine("in", "-o", "in").stdout.split() == ["in/a-png-refined-2.png"]
    seeded = refine("in", "-o", "in", "--seed", "1").stdout.split()
    assert [read_settings(path).request.seed for path in seeded] == [1, 1]


def test_a_file_that_cannot_be_read_is_named_and_takes_no_other_with_it():
    Path("in/0.png").write_text("no picture")
    result = refine("in", "-o", "out", code=1)
    assert "0.png is not a picture" in result.stderr and "1 of 3" in result.stderr
    assert [Image.open(path).size for path in result.stdout.split()] == [(200, 200), (128, 128)]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["in", "-o", "one.png"], "-o should be one too"),
        (["in", "--box", "0,0,9,9"], "mark one picture"),
        (["."], "holds no pictures"),
        (["in/a.png", "--box", "500,500,600,600"], "outside"),
        (["in/a.png", "--box", "0,0,9,9", "--preset", "released"], "--method resample"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(arguments, says):
    (line,) = refine(*arguments, code=2).stderr.splitlines()
    assert says in line
