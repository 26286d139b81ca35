"""Inversion, and the way into and out of a photo."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hoifast import HoifastError, InputError
from hoifast.imaging.crop import Crop, working_sizes
from tests.support import plain
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap, relative_error
from tests.support.pipelines import PROMPT, load

# Masks of ones leave every latent pixel free, so nothing but the inversion holds the picture.
UNGUIDED = {"method": "blur", "guidance": {"pose_scale": 0, "interaction_scale": 0}, "rounds": 1}


def noise_photo(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(stock, photo):
    return (
        stock.vae.encode(stock.image_processor.preprocess(photo)).latent_dist.mean
        * stock.vae.config.scaling_factor
    )


@pytest.fixture(scope="module")
def pipe(tiny_folder):
    return load(tiny_folder, safety_checker=False)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_direct_inversion_returns_to_the_encoded_photo_in_every_round(tmp_path, decoded, prediction):
    stock, photo = random_pipeline(scheduler={"prediction_type": prediction}), noise_photo(64, 64)
    stock.save_pretrained(tmp_path)
    load(tmp_path, safety_checker=False).refine(
        photo, PROMPT, steps=11, **UNGUIDED | {"rounds": 2, "min_gain": 0}
    )
    assert len(decoded) == 2
    assert all(relative_error(latent, encoded(stock, photo)) < 2e-3 for latent in decoded)


def test_null_text_inversion_is_the_plain_one(pipe, stock, decoded):
    photo = noise_photo(64, 64)
    pipe.refine(photo, PROMPT, steps=4, inversion="null-text", **UNGUIDED)
    latent = encoded(stock, photo)
    assert relative_error(decoded[0] - latent, plain.null_text(stock, PROMPT, latent, 4) - latent) < 1e-2


@pytest.mark.parametrize(("inversion", "inversions"), [("replay", 0), ("direct", 1), ("null-text", 2)])
def test_only_the_papers_loop_inverts_before_every_round(pipe, inversion, inversions):
    reports = []
    pipe.generate(
        PROMPT, steps=1, method="pibg", rounds=2, min_gain=-1, inversion=inversion, progress=reports.append
    )
    assert [report.stage for report in reports].count("inversion") == inversions


@pytest.mark.parametrize("size", [(64, 64), (427, 640), (33, 21), (1000, 90)], ids=str)
def test_a_photo_keeps_its_size_and_its_pixels_outside_the_masks(pipe, size):
    photo = noise_photo(*size)
    result = pipe.refine(photo, PROMPT, steps=3, rounds=2, min_gain=-1, guidance={"threshold": 0.05})
    assert pixel_gap(result.rounds[0].image, photo) == 0
    allowed = Image.new("1", size)
    for entry in result.rounds[1:]:
        left, top, right, bottom = entry.box
        region = Image.fromarray(entry.masks.any((0, 1))).resize((right - left, bottom - top))
        allowed.paste(1, entry.box, region)
        changed = (np.asarray(entry.image) != np.asarray(photo)).any(-1)
        assert changed.any()
        assert not changed[~np.asarray(allowed)].any()


@pytest.mark.parametrize("inversion", ["direct", "null-text"])
def test_only_the_guided_cells_leave_the_photo(pipe, stock, decoded, inversion):
    photo = noise_photo(64, 64)
    result = pipe.refine(photo, PROMPT, steps=3, rounds=1, inversion=inversion)
    moved = (decoded[0] - encoded(stock, photo)).abs().amax(1)[0].numpy() > 1e-4
    assert (moved == result.rounds[1].masks.any((0, 1))).all()


def test_the_composite_is_what_is_scored(pipe):
    seen = []
    result = pipe.refine(
        noise_photo(200, 150), PROMPT, method="pibg", steps=2, score=lambda image, _: seen.append(image) or 0
    )
    assert seen == [entry.image for entry in result.rounds]
    assert [image.size for image in seen] == [(200, 150)] * 2


@given(
    size=st.tuples(st.integers(20, 1500), st.integers(20, 1500)),
    corners=st.tuples(*[st.floats(0, 0.45)] * 2, *[st.floats(0.55, 1)] * 2),
)
def test_a_frame_holds_its_subjects_and_maps_points_to_their_pixels(size, corners):
    box = np.multiply(corners, size * 2)
    crop = Crop(Image.new("RGB", size), tuple(box), working_sizes(128, 8))
    assert (np.array(crop.box[:2]) <= box[:2] + 1).all()
    assert (np.array(crop.box[2:]) >= box[2:] - 1).all()
    assert all(side % 8 == 0 and 0 < side <= 256 for side in crop.size)
    left, top, right, bottom = crop.box
    edges = np.array([[left - 0.5, top - 0.5, 7], [right - 0.5, bottom - 0.5, 7]], np.float32)
    np.testing.assert_allclose(
        crop.points(edges), [[-0.5, -0.5, 7], [crop.size[0] - 0.5, crop.size[1] - 0.5, 7]], atol=1e-3
    )


def test_a_small_subject_gets_a_crop_and_a_seam_that_fades():
    crop = Crop(Image.new("RGB", (2000, 1000)), (900, 400, 1000, 600), working_sizes(512, 8))
    assert (crop.box, crop.size) == ((694, 244, 1206, 756), (512, 512))
    row = np.asarray(crop.lay_back(Image.new("RGB", crop.size, "white"), np.ones((64, 64), bool)).render())[
        500, :, 0
    ]
    assert (row[:695].max(), row[950]) == (0, 255)
    assert np.abs(np.diff(row.astype(int))).max() <= 32


def test_refining_needs_a_safety_checker_or_the_word_that_it_does_not(tiny_folder):
    with pytest.raises(HoifastError, match=r"safety checker.*safety_checker=False"):
        load(tiny_folder).refine(noise_photo(64, 64), PROMPT)


@pytest.mark.parametrize(
    "options", [{"sampler": "euler", "method": "pibg"}, {"width": 64}, {"method": "sag"}], ids=str
)
def test_options_that_cannot_apply_to_a_photo_are_refused(pipe, options):
    with pytest.raises(InputError):
        pipe.refine(noise_photo(64, 64), PROMPT, **options)
