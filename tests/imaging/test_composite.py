"""A large photo is put together only in part, and each part is what the whole would show."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hoifast.imaging import composite
from hoifast.imaging.composite import Composite, Patch
from hoifast.imaging.crop import with_tone_of
from hoifast.imaging.reading import flatten
from tests.support.compare import pixel_gap

SIZE = 400, 300


def smooth(rng, size, channels=3):
    return Image.fromarray(rng.integers(0, 256, (3, 4, channels), np.uint8)).resize(size)


def random_box(rng):
    corner = rng.integers(0, 150, 2)
    return tuple(np.append(corner, corner + rng.integers(60, 150, 2)).tolist())


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_a_view_of_a_large_photo_is_that_part_of_the_whole(mode, seed):
    rng, fade = np.random.default_rng(seed), np.hanning(32)
    photo = smooth(rng, SIZE, len(mode))
    opacity = Image.fromarray((255 * np.outer(fade, fade)).astype(np.uint8))
    small, large = Composite(photo), Composite(photo, preview_pixels=200 * 150)
    for _ in range(3):
        patch = Patch(random_box(rng), smooth(rng, (32, 32)), opacity)
        small, large = small.with_patch(patch), large.with_patch(patch)
    whole = small.render()
    assert pixel_gap(whole, photo) > 8
    assert pixel_gap(large.render(), whole) == 0
    assert pixel_gap(large.preview(), flatten(whole).resize((200, 150), Image.Resampling.LANCZOS)) <= 8
    for box, size in (random_box(rng), (64, 48)), (random_box(rng), (300, 300)):
        assert pixel_gap(large.view(box, size), small.view(box, size)) <= 8
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(composite, "PREVIEW_PIXELS", 1000)  # strips of a few rows
        assert pixel_gap(large.render(), whole) <= 2


def test_what_lies_outside_the_mask_sets_a_repaints_tone():
    before, mask = np.random.default_rng(0).integers(50, 200, (40, 40, 3)), np.zeros((40, 40), bool)
    mask[:30] = True
    meant = before + 25 * mask[..., None]
    before, meant, painted = (
        Image.fromarray(np.uint8(x)) for x in (before, meant, meant + np.array([9, 0, -7]))
    )
    assert pixel_gap(with_tone_of(before, painted, mask), meant) == 0
    assert with_tone_of(before, painted, np.ones_like(mask)) is painted
