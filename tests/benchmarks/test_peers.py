"""The peers must do hoifast's mathematics, or the ratios mean nothing. These are ordinary tests."""

import pytest
import torch

from hoifast import Pipeline, Request
from hoifast.perception.perceiver import Perceiver
from tests.support.compare import pixel_gap
from tests.support.scenes import FixedDetector

from .peers import Peer
from .stock import StockNetworks
from .workload import PROMPT

CPU, STEPS = torch.device("cpu"), 4


@pytest.fixture(scope="module")
def pipeline(tiny_folder):
    return Pipeline.load(tiny_folder, device=CPU, detector=FixedDetector())


@pytest.fixture(scope="module")
def stock(tiny_folder):
    return StockNetworks(tiny_folder, CPU, torch.float32), Perceiver(CPU, FixedDetector())


@pytest.mark.parametrize("tuned", [False, True])
def test_a_peer_gives_hoifasts_guided_images(pipeline, stock, tuned):
    prompts = [PROMPT, "a person feeding a horse"]
    results = pipeline.generate_many(Request.batch(prompts, seed=0, steps=STEPS, rounds=1))
    drafts, images = Peer(*stock, prompts, STEPS, tuned=tuned).generate()
    for result, draft, image in zip(results, drafts, images, strict=True):
        assert pixel_gap(draft, result.rounds[0].image) <= 1
        assert pixel_gap(image, result.rounds[1].image) <= 1
        assert pixel_gap(image, draft) > 4


def test_the_papers_loop_gives_hoifasts_null_text_rounds(pipeline, stock):
    result = pipeline.generate(PROMPT, seed=0, steps=STEPS, rounds=2, min_gain=-1, inversion="null-text")
    images = Peer(*stock, [PROMPT], STEPS).rounds(2)
    for image, entry in zip(images, result.rounds, strict=True):
        assert pixel_gap(image, entry.image) <= 1
    assert pixel_gap(*images[1:]) > 4
