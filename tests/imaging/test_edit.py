"""Masks as people save them, and the inpaintings that are refused before any model loads."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from hoifast import InpaintRequest, InputError
from hoifast.imaging.edit import Edit

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (8, 16, 40, 32))


def edit(mask=None, object_mask=None, *, has_adapter=True, prompt="a person holding two Cups", **options):
    request = InpaintRequest(prompt, **{"object": "cup"} | options)
    return Edit.of(PHOTO, request, mask, object_mask, has_adapter=has_adapter)


def with_alpha(picture, alpha):
    picture = picture.convert("RGB")
    picture.putalpha(alpha)
    return picture


CLEAR = ImageOps.invert(MASK)
FORMS = {
    "bits.png": MASK.convert("1"),
    "palette.png": MASK.convert("RGB").quantize(2),
    "deep.png": Image.fromarray(np.asarray(MASK).astype(np.uint16) * 257),
    "lossy.jpg": MASK.convert("RGB"),
    "cmyk.jpg": MASK.convert("CMYK"),
    "opaque.png": MASK.convert("RGBA"),
    "erased to clear black.png": with_alpha(CLEAR, CLEAR),
    "with a clear margin.png": with_alpha(
        ImageOps.expand(MASK.crop((2, 2, 62, 46)), 2, 255), ImageOps.expand(Image.new("L", (60, 44), 255), 2)
    ),
    "hole in black.png": with_alpha(Image.new("L", MASK.size), CLEAR),
    "hole in white.png": with_alpha(Image.new("L", MASK.size, 255), CLEAR).convert("LA"),
    "hole in the photo.webp": with_alpha(PHOTO, CLEAR),
    "double.tiff": MASK.resize((128, 96), Image.Resampling.NEAREST),
    "half.png": MASK.reduce(2),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_form_of_a_mask_repaints_the_same_pixels(tmp_path, name):
    FORMS[name].save(path := tmp_path / name)
    assert edit(path).hole.tobytes() == MASK.tobytes()
    assert edit(path, invert_mask=True).hole.tobytes() == CLEAR.tobytes()


def test_a_turned_mask_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    MASK.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "turned.png", exif=exif)
    assert edit(path).hole.tobytes() == MASK.tobytes()


def test_boxes_add_up_and_may_reach_over_the_edge():
    assert edit(boxes=[(8, 16, 20, 32), (19.5, 16.5, 39.1, 31.9)]).hole.tobytes() == MASK.tobytes()
    assert edit(box=(-5, 40, 10, 1e300)).hole.getbbox() == (0, 40, 10, 48)


def test_the_object_is_placed_by_its_tokens_unless_a_place_is_given():
    assert edit(MASK).request.placement == "token"
    assert edit(MASK).request.object_span() == (21, 25)
    assert edit(MASK, object_box=(9, 17, 20, 20), prompt="").request.placement is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --mask or --box"),
        ({"mask": MASK, "box": (0, 0, 5, 5)}, "either --mask or --box"),
        ({"mask": MASK.resize((48, 48))}, "48x48 and the image 64x48"),
        ({"mask": Image.new("L", PHOTO.size, 1)}, "mask is empty"),
        ({"box": (0, 0, 64, 48), "invert_mask": True}, "mask is empty"),
        ({"box": (0, 0, 5, 5), "boxes": [(0, 0, 9, 9)]}, "either box or boxes"),
        ({"mask": np.asarray(MASK)}, "should be a path, a binary file or a PIL image, not ndarray"),
        ({"box": (64, 0, 90, 9)}, "outside the 64x48 image"),
        ({"box": (30, 0, 20, 9)}, "X1 < X2"),
        ({"mask": MASK, "object_box": (50, 0, 60, 9)}, "no pixel among those to repaint"),
        ({"mask": MASK, "object_mask": MASK, "placement": "prompt"}, "give one of them"),
        ({"mask": MASK, "prompt": "a cupboard"}, "does not name 'cup'.*--placement prompt"),
        ({"mask": MASK, "object": " "}, "object"),
        ({"mask": MASK, "object": None, "placement": "prompt"}, "needs --object"),
        ({"mask": MASK, "has_adapter": False, "placement": "token"}, "--placement needs a ControlNet"),
        ({"mask": MASK, "has_adapter": False, "object_mask": MASK}, "--object-mask needs a ControlNet"),
        ({"mask": MASK, "has_adapter": False, "control_scale": 1}, "--control-scale needs a ControlNet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        edit(**options)
