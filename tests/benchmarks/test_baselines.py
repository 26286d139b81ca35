"""The baselines must do hoifast's mathematics, or the ratios mean nothing. These are ordinary tests."""

import shutil

import pytest
import torch
from PIL import Image

from hoifast import Pipeline, Request
from hoifast.perception.perceiver import Perceiver
from tests.benchmarks.baselines import Baseline
from tests.benchmarks.inpainting import InpaintingBaseline
from tests.benchmarks.stock import StockNetworks
from tests.benchmarks.workload import PROMPT
from tests.support.compare import pixel_gap
from tests.support.scenes import FixedDetector

CPU, STEPS = torch.device("cpu"), 4


@pytest.fixture(scope="module")
def pipeline(tiny_folder):
    return Pipeline.load(tiny_folder, device=CPU, detector=FixedDetector(), safety_checker=False)


@pytest.fixture(scope="module")
def stock(tiny_folder):
    return StockNetworks(tiny_folder, CPU, torch.float32), Perceiver(CPU, FixedDetector())


@pytest.mark.parametrize(("tuned", "fast"), [(False, False), (True, False), (True, True)])
def test_a_baseline_gives_hoifasts_guided_images(pipeline, stock, tuned, fast):
    prompts = [PROMPT, "a person feeding a horse"]
    results = pipeline.generate_many(
        Request.batch(
            prompts, seed=0, steps=STEPS, rounds=1, method="pibg", fast=fast, guidance={"skipped_share": 0}
        )
    )
    drafts, images = Baseline(*stock, prompts, STEPS, tuned=tuned, fast=fast).generate()
    for result, draft, image in zip(results, drafts, images, strict=True):
        assert pixel_gap(draft, result.rounds[0].image) <= 1
        assert pixel_gap(image, result.rounds[1].image) <= 1
        assert pixel_gap(image, draft) > 4


@pytest.mark.parametrize(("inversion", "rounds"), [("null-text", 2), ("direct", 1)])
def test_the_papers_loop_gives_hoifasts_rounds(pipeline, stock, inversion, rounds):
    """After a direct inversion hoifast replays, so only its first round is the loop's."""
    result = pipeline.generate(
        PROMPT, seed=0, steps=STEPS, rounds=rounds, min_gain=-1, inversion=inversion, method="pibg"
    )
    images = Baseline(*stock, [PROMPT], STEPS).rounds(rounds, inversion)
    for image, entry in zip(images, result.rounds, strict=True):
        assert pixel_gap(image, entry.image) <= 1
    assert pixel_gap(*images[-2:]) > 4


def test_a_baseline_gives_hoifasts_refined_photo(pipeline, stock):
    photo = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).convert("RGB")
    result = pipeline.refine(photo, PROMPT, steps=STEPS, rounds=1, inversion="direct")
    image = Baseline(*stock, [PROMPT], STEPS).refine(photo, "direct")
    assert pixel_gap(image, result.rounds[1].image) <= 1
    assert pixel_gap(image, photo) > 4


def test_the_inpainting_baseline_gives_hoifasts_images(tiny_inpainting, tmp_path):
    model, adapter = tiny_inpainting[0], tmp_path / "adapter"
    shutil.copytree(tiny_inpainting[1], adapter, ignore=shutil.ignore_patterns("lora"))
    photo, mask = (
        Image.effect_mandelbrot((128, 128), (-2, -1, 1, 1), 50).convert("RGB"),
        Image.new("L", (128, 128)),
    )
    mask.paste(255, (0, 0, 128, 96))
    names, inner = ["horse", "person"], (0, 0, 128, 90)  # the baseline has no seam
    baseline = InpaintingBaseline(StockNetworks(model, CPU, torch.float32), adapter)
    images = baseline.inpaint([photo] * 2, [mask] * 2, [PROMPT] * 2, names, STEPS, [0, 1])
    pipeline = Pipeline.load(model, adapter=adapter, device=CPU, safety_checker=False)
    for seed, (name, image) in enumerate(zip(names, images, strict=True)):
        result = pipeline.inpaint(photo, PROMPT, mask=mask, object=name, steps=STEPS, seed=seed)
        assert pixel_gap(image.crop(inner), result.image.crop(inner)) <= 1
