"""FLUX and SD 3 draft, resample and inpaint through diffusers' own pipelines."""

import time

import numpy as np
import pytest
import torch
from PIL import Image

from hoifast import DeadlineExceeded, InputError, Pipeline, Request
from hoifast.evaluation.interactions import by_name
from hoifast.evaluation.sampling import sample
from hoifast.imaging.repeat import read_request
from tests.support.compare import pixel_gap
from tests.support.families import random_flux, random_sd3
from tests.support.pipelines import PROMPT, load
from tests.support.scenes import FixedDetector

PHOTO, BOX = Image.new("RGB", (96, 80), "gray"), (20, 20, 60, 60)


@pytest.fixture(scope="module", params=[random_flux, random_sd3], ids=["flux", "sd3"])
def family(request):
    stock = request.param()
    return stock, Pipeline.from_pipe(stock, detector=FixedDetector(), safety_checker=False)


def only_the_box_changed(image):
    changed = (np.asarray(image) != 128).any(2)
    return changed[20:60, 20:60].sum() == changed.sum() > 0


def test_the_draft_is_the_pipelines_own_with_its_defaults_from_memory_and_from_a_folder(family, tmp_path):
    stock, pipe = family
    (expected,) = stock(PROMPT, width=64, height=48, generator=torch.Generator().manual_seed(5)).images
    stock.save_pretrained(tmp_path / "model")
    for each in pipe, load(tmp_path / "model"):
        reports = []
        result = each.generate(PROMPT, seed=5, width=64, height=48, rounds=0, progress=reports.append)
        assert pixel_gap(result.image, expected) == 0
        assert [(report.step, report.steps) for report in reports] == [(k + 1, 28) for k in range(28)]
    result.save(tmp_path / "draft.png")


def test_refine_resamples_a_weak_region(family):
    result = family[1].refine(PHOTO, PROMPT, steps=1, candidates=2, rounds=1, seed=0, box=BOX)
    assert len(result.repair.attempts[0].candidates) == 2
    assert pixel_gap(*(result.choose(0, k).image for k in (0, 1))) > 0
    assert only_the_box_changed(result.image)


def test_a_candidate_takes_the_steps_that_were_asked_for(family):
    seen = []
    family[1].refine(PHOTO, PROMPT, steps=1, candidates=1, rounds=1, seed=0, box=BOX, progress=seen.append)
    assert [each.step for each in seen] == [1]


def test_inpainting_fills_the_box(family):
    assert only_the_box_changed(family[1].inpaint(PHOTO, PROMPT, box=BOX, steps=1, strength=0.5).image)


@pytest.mark.parametrize(
    "options",
    [{"method": "pibg"}, {"method": "sag"}, {"inversion": "direct"}, {"sampler": "ddim"}],
)
def test_what_needs_a_unet_is_refused_by_name(family, options):
    with pytest.raises(InputError, match=type(family[0]).__name__) as refusal:
        family[1].submit(PROMPT, **options)
    assert {refusal.value.field} == options.keys()


def test_weights_in_a_prompt_are_reported_as_unread(family):
    result = family[1].generate("a (horse:1.3)", width=16, height=16, steps=1, rounds=0)
    assert result.warnings[-1].endswith("as words.")


def test_a_size_that_splits_a_patch_is_refused():
    with pytest.raises(InputError, match="multiple of 16"):
        Pipeline.from_pipe(random_sd3()).submit(PROMPT, width=72)


def test_a_deadline_ends_the_call_between_its_steps(family):
    reports = []

    def slow(report):
        reports.append(report)
        time.sleep(0.05)

    with pytest.raises(DeadlineExceeded):
        family[1].submit(PROMPT, width=16, height=16, steps=200, timeout=0.1, progress=slow).result()
    assert len(reports) <= 3


def test_refine_takes_a_stored_plain_prompt_as_it_was_written(family):
    draft = family[1].generate("a horse (brown)", width=16, height=16, steps=1, rounds=0)
    assert family[1].refine(draft.to_png(), rounds=0).request.prompt == "a horse (brown)"


def test_a_benchmark_of_drafts_and_resampling_is_made_and_extended(tmp_path):
    random_sd3().save_pretrained(tmp_path / "model")
    request = Request("", width=16, height=16, steps=1, resample_steps=1, candidates=1, rounds=1)
    models = {"model": tmp_path / "model", "device": "cpu", "detector": FixedDetector()}
    for count in 1, 2:
        arguments = tmp_path / "samples", [by_name("ride_horse")], ["plain", "resample"], range(count)
        summary = sample(*arguments, request=request, **models)
    assert (summary.made, summary.images) == (2, {"plain": 2, "resample": 2})


def test_a_lora_tag_that_was_not_loaded_is_reported(family):
    result = family[1].generate("a horse <lora:ink:0.8>", width=16, height=16, steps=1, rounds=0)
    assert "asks for the LoRA ink at 0.8, but it is not loaded" in result.warnings[-1]


def test_a_picture_of_another_family_is_repeated_as_far_as_it_can_be(family, tiny_folder):
    with load(tiny_folder) as unet:
        for maker, repeater, sampler in (unet, family[1], "pipeline"), (family[1], unet, "ddim"):
            picture = maker.generate(PROMPT, width=32, height=32, steps=1, rounds=0, seed=7).to_png()
            result = repeater.generate(read_request(picture))
            assert (result.seed, result.request.sampler) == (7, sampler)
            assert any(f"and uses `sampler='{sampler}'`" in each for each in result.warnings)


def test_a_local_model_that_was_changed_in_place_is_named_when_its_picture_is_repeated(tmp_path):
    (stock := random_sd3()).save_pretrained(tmp_path / "model")
    with load(tmp_path / "model") as pipeline:
        picture = pipeline.generate(PROMPT, width=16, height=16, steps=1, rounds=0).to_png()
    stock.transformer.proj_out.bias.data += 1
    stock.save_pretrained(tmp_path / "model")
    with load(tmp_path / "model") as pipeline:
        assert "was made with the model" in " ".join(pipeline.generate(read_request(picture)).warnings)


def test_schnell_takes_four_steps_for_a_draft_and_a_candidate():
    pipe = Pipeline.from_pipe(
        random_flux(guidance_embeds=False), detector=FixedDetector(), safety_checker=False
    )
    drafts = [
        pipe.generate(PROMPT, width=16, height=16, rounds=0, fast=fast).request for fast in (False, True)
    ]
    assert [each.steps for each in drafts] == [4, 4]
    assert pipe.refine(PHOTO, PROMPT, rounds=0).request.resample_steps == 4
