"""Inpainting against diffusers, and the way into and out of a photo."""

import json
import shutil
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionInpaintPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from hoifast import HoifastError, InpaintRequest, InputError, read_settings
from hoifast.imaging.crop import Crop, working_sizes
from tests.support import plain_gecho
from tests.support.adapters import TINY_INPAINT
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap, relative_error
from tests.support.pipelines import gated, load

PROMPT, BOX, PLACE = "a person swinging a baseball bat outside", (19, 10, 101, 120), (40, 50, 90, 85)


def noise_photo(size=(128, 128)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))


def drawn(box, size=(128, 128)):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


@pytest.fixture(scope="module")
def painter(tiny_inpainting):
    model, adapter, _ = tiny_inpainting
    return load(model, adapter=adapter, safety_checker=False)


def seeded(steps):
    return {
        "num_inference_steps": steps,
        "generator": torch.Generator().manual_seed(3),
        "output_type": "latent",
    }


def test_with_a_fixed_mask_the_latents_are_those_of_diffusers_in_guess_mode(
    painter, tiny_inpainting, decoded
):
    stock, photo = tiny_inpainting[2], noise_photo()
    for place in {"object_box": PLACE}, {"object_mask": drawn(PLACE)}, {"object_box": BOX}:
        painter.inpaint(photo, "a cup", mask=drawn(BOX), object="a cup", steps=5, seed=3, **place)
    control = {"control_image": drawn(PLACE).convert("RGB"), "controlnet_conditioning_scale": 0.9}
    expected = stock("a cup", photo, drawn(BOX), **control, guess_mode=True, **seeded(5)).images
    by_box, by_mask, elsewhere = (relative_error(latent, expected) for latent in decoded)
    assert by_box == by_mask < 5e-6 < 10 * by_box < elsewhere


def test_with_no_adapter_it_is_diffusers_inpainting_and_says_so(tiny_inpainting, decoded):
    result = load(tiny_inpainting[0], safety_checker=False).inpaint(
        noise_photo(), PROMPT, box=BOX, steps=4, seed=3
    )
    stock = StableDiffusionInpaintPipeline.from_pretrained(tiny_inpainting[0])
    stock.scheduler = DDPMScheduler.from_config(stock.scheduler.config, clip_sample=False)
    assert relative_error(decoded[0], stock(PROMPT, noise_photo(), drawn(BOX), **seeded(4)).images) < 1e-5
    assert "baseline" in result.warnings[0]


@pytest.mark.parametrize("size", [(128, 128), (144, 112)], ids=str)
@pytest.mark.parametrize("placement", ["token", "prompt"])
def test_attention_masks_are_those_of_stored_matrices(painter, tiny_inpainting, decoded, placement, size):
    photo, mask = noise_photo(size), drawn((0, 3, size[0], 99), size)
    options = {"steps": 5, "seed": 1, "placement": placement}
    result = painter.inpaint(photo, PROMPT, mask=mask, object="baseball bat", **options)
    latent, masks = plain_gecho.inpaint(tiny_inpainting[2], photo, mask, PROMPT, "baseball bat", **options)
    assert masks.flatten(1).any(1).all()
    assert np.array_equal(result.trace.places, masks[:, ::8, ::8])
    assert relative_error(decoded[0], latent) < 1e-5


def test_a_batch_changes_no_ones_masks(painter):
    requests = [
        InpaintRequest(PROMPT, object="baseball bat", box=BOX, seed=1, steps=5),
        InpaintRequest(PROMPT, object="person", box=PLACE, seed=2, steps=3, sampler="dpm++2m"),
        InpaintRequest("", object="cup", box=BOX, placement="prompt", seed=3, steps=4, control_scale=3),
        InpaintRequest("a", object="dog", box=BOX, placement="prompt", seed=4, steps=2),
        InpaintRequest("", object="cup", box=BOX, object_box=PLACE, seed=5, steps=4),
        InpaintRequest("", box=BOX, seed=6, steps=4),
    ]
    with gated(painter):
        futures = [painter.submit_inpaint(noise_photo(), request) for request in requests]
    assert not wait(futures, 60).not_done
    for request, future in zip(requests, futures, strict=True):
        alone, together = painter.inpaint(noise_photo(), request), future.result()
        assert np.array_equal(alone.trace.places, together.trace.places)
        assert pixel_gap(alone.image, together.image) <= 1
    assert "No object" in together.warnings[0]


def test_a_fixed_mask_is_embedded_once(painter, monkeypatch):
    engine, calls = painter.models.primary.engine, []
    embed = engine.mask_embedding
    monkeypatch.setattr(engine, "mask_embedding", lambda masks: calls.append(1) or embed(masks))
    painter.inpaint(noise_photo(), "", object="cup", box=BOX, object_box=PLACE, steps=4)
    assert len(calls) == 1


@pytest.mark.parametrize("size", [(427, 640), (1500, 200), (9, 7)], ids=str)
def test_a_photo_keeps_its_size_and_every_pixel_outside_the_mask(painter, size):
    photo, mask = noise_photo(size), Image.new("L", size)
    ImageDraw.Draw(mask).ellipse(list(np.multiply((0.1, 0.3, 0.6, 1.1), size * 2)), 255)
    result = painter.inpaint(photo, "a cup", mask=mask, object="cup", steps=2)
    changed, inside = (np.asarray(result.image) != np.asarray(photo)).any(-1), np.asarray(mask) > 0
    assert not changed[~inside].any()
    assert changed[inside].mean() > 0.95


def test_no_one_waits_while_a_result_is_laid_into_its_photo(painter, monkeypatch):
    paste, others = Crop.paste, []

    def slow(*arguments, **options):
        if not others:
            others.append(painter.submit_inpaint(noise_photo(), "", box=BOX, steps=1))
            others[0].result(30)
        return paste(*arguments, **options)

    monkeypatch.setattr(Crop, "paste", slow)
    assert painter.inpaint(noise_photo(), "", box=BOX, steps=1).image.size == (128, 128)


def test_a_stroke_between_the_latents_pixels_still_reaches_the_model(painter):
    result = painter.inpaint(noise_photo(), "", box=(10, 10, 100, 12), steps=1)
    assert result.trace.hole[::8, ::8][1, 1:13].all()


@given(
    size=st.tuples(st.integers(1, 400), st.integers(1, 400)),
    corners=st.tuples(*[st.floats(0, 0.99)] * 2, *[st.floats(0, 1)] * 2),
)
def test_the_seam_goes_inward_and_leaves_a_core(size, corners):
    low = np.floor(np.multiply(corners[:2], size)).astype(int)
    box = *map(int, low), *map(int, low + 1 + corners[2:] * (size - low - 1))
    crop = Crop(Image.new("RGB", size), box, working_sizes(512, 8))
    filled = crop.paste(Image.new("RGB", crop.size, "white"), crop.seam(drawn(box, size))).render()
    assert (filled.size, filled.getbbox(), np.asarray(filled).max()) == (size, box, 255)
    assert crop.extract_mask(drawn(box, size)).any()


def test_ordinary_photos_share_one_size():
    frames = [
        Crop(Image.new("RGB", size), (30, 20, 400, 390), working_sizes(512, 8))
        for size in [(640, 427), (480, 640), (4032, 3024)]
    ]
    assert {crop.size for crop in frames} == {(512, 512)}


def test_the_settings_make_the_inpainting_again(painter, tmp_path):
    result = painter.inpaint(noise_photo(), PROMPT, object="Baseball_Bat", box=BOX, steps=2)
    result.save(tmp_path / "image.png")
    settings = read_settings(tmp_path / "image.png")
    assert (settings.origin.task, settings.origin.adapter) == ("inpaint", "adapter")
    assert pixel_gap(painter.inpaint(noise_photo(), settings.request).image, result.image) == 0


def test_an_object_beyond_the_prompts_end_is_refused(painter):
    with pytest.raises(InputError, match=r"cut before it names 'cup'.*placement='prompt'"):
        painter.submit_inpaint(noise_photo(), "x " * 230 + "cup", object="cup", box=BOX)


def test_a_text_to_image_pipeline_loads_its_inpainting_model_when_it_is_needed(
    tiny_folder, tiny_inpainting, painter
):
    model, adapter, _ = tiny_inpainting
    request = InpaintRequest(PROMPT, object="bat", box=BOX, steps=2, seed=0)
    both = load(tiny_folder, inpaint_model=model, adapter=adapter, safety_checker=False)
    assert pixel_gap(*(pipe.inpaint(noise_photo(), request).image for pipe in (both, painter))) == 0
    with pytest.raises(HoifastError, match="stable-diffusion-2-inpainting"):  # the tests run offline
        load(tiny_folder, adapter=adapter).inpaint(noise_photo(), "", box=BOX)
    with pytest.raises(InputError, match="no inpainting checkpoint"):
        load(tiny_folder, task="inpaint", adapter=adapter)


def test_inpainting_is_checked_for_safety(tiny_inpainting, tmp_path):
    with pytest.raises(HoifastError, match=r"safety checker.*safety_checker"):
        load(tiny_inpainting[0]).inpaint(noise_photo(), "", box=BOX)
    random_pipeline(TINY_INPAINT, safety="flags").save_pretrained(tmp_path)
    result = load(tmp_path).inpaint(noise_photo(), "", box=BOX, steps=1)
    assert (result.flagged, result.trace) == (True, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["architecture"].update(cross_attention_dim=768), "another architecture .*768"),
        (lambda m: m.update(version=99), "upgrade hoifast"),
        (lambda m: m.pop("architecture"), "damaged"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_inpainting, tmp_path, change, message):
    model, adapter, _ = tiny_inpainting
    manifest = shutil.copytree(adapter, tmp_path / "other") / "adapter.json"
    change(content := json.loads(manifest.read_text()))
    manifest.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load(model, adapter=tmp_path / "other")


def test_the_adapters_lora_can_be_left_out(tiny_inpainting, painter):
    model, adapter, _ = tiny_inpainting
    without = load(model, adapter=adapter, adapter_lora=0, safety_checker=False)
    base = load(model, safety_checker=False)
    images = [p.inpaint(noise_photo(), "", box=BOX, steps=2, seed=0).image for p in (without, base, painter)]
    assert pixel_gap(*images[:2]) == 0 < pixel_gap(*images[1:])
    assert len({p.models.primary.engine.networks.weights.digest for p in (without, base, painter)}) == 3
