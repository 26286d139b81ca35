"""What a photo keeps on its way through the pipeline."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageCms

from hoifast import Pipeline
from hoifast.imaging.composite import PREVIEW_PIXELS
from hoifast.perception.scene import describe
from hoifast.sampling.model import Model
from tests.support.pipelines import PROMPT, load
from tests.support.scenes import FixedDetector, fixed_instances

GREY = 40


@pytest.fixture(scope="module")
def mini():
    return Pipeline.load("mini", device="cpu", engine="torch", detector=FixedDetector())


@pytest.fixture
def paints_grey(monkeypatch):
    decode = Model.decode
    monkeypatch.setattr(Model, "decode", lambda *given: Image.new("RGB", decode(*given).size, (GREY,) * 3))


def cutout(side):
    """Noise, whose alpha rises from the transparent left edge to the opaque right half."""
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 4), np.uint8)
    pixels[..., 3] = np.linspace(-128, 640, side).clip(0, 255)
    return pixels


@pytest.mark.parametrize("side", [128, 1500])
def test_inpainting_keeps_every_byte_outside_the_mask_and_is_opaque_inside(mini, side):
    photo, hole = cutout(side), np.zeros((side, side), bool)
    hole[20:-20, side // 16 : -20] = True
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(photo).save(file := io.BytesIO(), "TIFF", icc_profile=profile, description="at home")
    saved = Image.open(io.BytesIO(mini.inpaint(file, PROMPT, mask=hole, steps=1).to_png()))
    assert (np.asarray(saved)[~hole] == photo[~hole]).all()
    assert (np.asarray(saved)[hole, 3] == 255).all()
    assert saved.info.keys() == {"icc_profile", "parameters", "hoifast"}
    assert saved.info["icc_profile"] == profile


@pytest.mark.parametrize("options", [{"method": "pibg"}, {"box": (0, 0, 100, 100), "candidates": 1}], ids=str)
def test_refining_leaves_the_transparency_as_it_is(mini, options):
    photo = cutout(128)
    refined = np.asarray(mini.refine(photo, PROMPT, steps=2, rounds=1, **options).rounds[1].image)
    assert (refined != photo).any()
    assert (refined[..., 3] == photo[..., 3]).all()
    assert (refined == photo)[photo[..., 3] == 0].all()


@pytest.mark.parametrize("side", [512, 1500])
def test_the_seam_of_an_erased_hole_does_not_fade_into_white(mini, paints_grey, side):
    erased = Image.new("RGBA", (side, side), (GREY, GREY, GREY, 255))
    erased.paste((255, 255, 255, 0), (101, 101, 403, 403))
    result = mini.inpaint(erased, PROMPT, mask=erased, steps=1)
    assert result.image.getcolors() == [(side**2, (GREY,) * 3)]
    assert np.asarray(result.trace.before)[~result.trace.hole].max() <= GREY + 8  # nor does the model see any


@pytest.mark.parametrize("method", ["pibg", "resample"])
def test_a_large_photo_is_detected_small_and_reported_in_its_own_pixels(tiny_folder, paints_grey, method):
    detected, scored, photo = [], [], Image.new("RGB", (2400, 1800), "white")

    def detector(images):
        detected.extend(image[0].numel() for image in images)
        return FixedDetector()(images)

    def score(image, scene):
        scored.append((image.size, scene.people[0].mask.shape))
        return -np.asarray(image.reduce(8)).mean()

    pipe = load(tiny_folder, detector=detector, safety_checker=False)
    result = pipe.refine(photo, PROMPT, method=method, steps=2, rounds=1, candidates=1, score=score)
    assert max(detected) <= PREVIEW_PIXELS
    assert set(scored) == {((2400, 1800), (1800, 2400))}
    assert (result.image.size, result.changed) == (photo.size, True)
    assert result.image is result.rounds[1].image

    scene = pickle.loads(pickle.dumps(result.rounds[0].scene))
    whole = describe(fixed_instances(1800, 2400), (1800, 2400), PROMPT, scene.guidance)
    for name in "joints", "pose_points":  # the fixed scene rounds to 8 pixels
        np.testing.assert_allclose(getattr(scene, name), getattr(whole, name), atol=12)
    np.testing.assert_allclose(scene.contacts[:2], whole.contacts[:2], atol=12)
    assert scene.people[0] is scene.instances[0]
    for found, truth in zip(scene.instances, whole.instances, strict=True):
        assert found.box == pytest.approx(truth.box, abs=12)
        assert (found.mask.dtype, found.shape) == (bool, truth.shape)
        assert (found.mask != truth.mask).mean() < 0.005
        assert found.area == pytest.approx(found.mask.sum(), rel=0.005)
        assert [found.covers(1200, x) for x in range(0, 2400, 7)] == found.mask[1200, ::7].tolist()
        assert (replace(found, score=0).mask == found.mask).all()
