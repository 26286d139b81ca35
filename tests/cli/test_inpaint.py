import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from hoifast import Pipeline
from hoifast.cli import main
from hoifast.loading.bundle import MINI
from tests.support.compare import pixel_gap
from tools.mini.ablation import measure_arm
from tools.mini.render.scene import render

PROMPT, BOX = "a person holding an umbrella", "10,2,120,126"


@pytest.fixture
def inpaint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(render(0).image).save("scene.png")

    def run(*arguments, code=0):
        command = ["inpaint", "scene.png", PROMPT, "--model", "mini", "--device", "cpu", "--steps", "3"]
        result = CliRunner().invoke(main, [*command, *arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


def test_it_writes_the_librarys_images_and_their_explanations(inpaint):
    result = inpaint("--object", "umbrella", "--box", BOX, "-n", "2", "--seed", "7", "--json", "--explain")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(r["path"], r["placement"]) for r in records] == [(f"scene-{k}.png", "token") for k in (7, 8)]
    assert Path(records[0]["model_path"]) == MINI / "inpaint"
    assert Image.open(records[0]["explain_path"]).height > 700  # it has the row of steps
    options = {"object": "umbrella", "box": BOX.split(","), "steps": 3, "seed": 8}
    expected = Pipeline.load("mini", device="cpu").inpaint("scene.png", PROMPT, **options).image
    assert pixel_gap(Image.open("scene-8.png"), expected) <= 1


def test_with_no_adapter_it_says_that_it_is_the_baseline(inpaint):
    assert "baseline" in inpaint("--adapter", "none", "--box", BOX).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--box 1,2,3 --object cup", "'1,2,3' is no box"),
        ("--box 1,2,30,40", "give --object"),
        ("--box 1,2,30,40 --object cup", "--placement prompt"),
        ("--mask missing.png --object umbrella", "missing.png cannot be read"),
        ("--mask mask.png --object umbrella -o mask.png", "is an input"),
        ("--box 1,2,30,40 --adapter none --placement token", "needs a ControlNet"),
        ("--box 1,2,30,40 --adapter none --adapter-lora 0", "needs an adapter"),
        ("--box 1,2,30,40 --adapter . --object umbrella", "has no adapter.json"),
    ],
)
def test_refusals_are_one_line_and_load_nothing(inpaint, monkeypatch, arguments, message):
    Image.new("L", (128, 128), 255).save("mask.png")
    monkeypatch.setattr(Pipeline, "load", None)
    (line,) = inpaint(*arguments.split(), code=2).stderr.splitlines()
    assert message in line


def test_on_mini_the_controlnet_puts_the_object_where_it_is_asked_for():
    base, steered = (
        np.nan_to_num(measure_arm(MINI, arm, range(6), "cpu")[0]).mean()
        for arm in ("base", "ControlNet and LoRA, given box")
    )
    assert steered > max(0.8, base)
