"""What random weights cannot show, on the bundled trained model."""

import json
import socket

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from hoifast import Pipeline
from hoifast.cli import main
from hoifast.loading.bundle import MINI
from tests.support.compare import pixel_gap
from tests.support.pipelines import load_stock
from tests.support.plain import SCHEDULERS
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render
from tools.mini.rounds import psnr, reproductions
from tools.mini.study import plan

PROMPT = "a person riding a bicycle"


@pytest.fixture(scope="module")
def mini():
    return Pipeline.load("mini", device="cpu")


def test_the_returned_score_is_never_under_the_drafts(mini):
    results = mini.generate_many(
        request.replace(steps=25, rounds=3, method="pibg") for request in plan(range(12))[1]
    )
    scores = [[entry.score for entry in result.rounds] for result in results]
    assert any(each[-1] < each[0] for each in scores), "no round went down, so this would prove nothing"
    for result, each in zip(results, scores, strict=True):
        assert each[result.best_round] == max(each)
        assert all(gain >= 0.01 for gain in np.diff(each)[:-1])


def test_its_draft_is_diffusers(mini):
    stock = load_stock(MINI / "generate").to(dtype=torch.float32)
    stock.scheduler = SCHEDULERS["ddim"](stock.scheduler.config)
    (expected,) = stock(PROMPT, generator=torch.Generator().manual_seed(3)).images
    assert pixel_gap(mini.generate(PROMPT, seed=3, rounds=0).image, expected) <= 1


def test_each_way_back_to_a_picture_is_as_good_as_it_should_be(mini):
    decibels = {name: np.array(each) for name, each in reproductions(mini, range(2)).items()}
    assert np.isinf(decibels["replay"]).tolist() == [True, True]
    assert (decibels["direct"] >= 40).all()
    assert (decibels["null-text"] > decibels["plain DDIM"]).all()


def test_refining_a_sound_picture_does_not_spoil_it(mini):
    scene = render(0, INTERACTIONS[0], size=300)
    photo = Image.fromarray(np.pad(scene.image, [(20, 7), (60, 67), (0, 0)], "edge"))
    result = mini.refine(photo, scene.interaction.captions[0], rounds=1, method="pibg")
    refined = result.rounds[1].image
    assert 0 < (np.asarray(refined) != np.asarray(photo)).any(-1).mean() < 0.1
    assert psnr(refined, photo) > 35


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_the_first_command_needs_no_network(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it reached for the network"))
    arguments = [
        "generate",
        PROMPT,
        "--model",
        "mini",
        "--explain",
        "--seed",
        "0",
        "--json",
        "-o",
        str(tmp_path),
    ]
    record = json.loads(
        CliRunner().invoke(main, [*arguments, "--engine", engine], catch_exceptions=False).stdout
    )
    assert Image.open(record["path"]).size == (128, 128)
    assert Image.open(record["explain_path"]).width > 1000
    assert len(record["rounds"][0]["joints"]) == 17
    assert record["rounds"][0]["contacts"]
