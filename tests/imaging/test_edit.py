"""What an inpainting repaints, and those that are refused before any model loads."""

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


def test_inverting_swaps_the_parts_and_chooses_the_strokes_of_a_transparent_layer():
    assert edit(MASK, invert_mask=True).hole.tobytes() == ImageOps.invert(MASK).tobytes()
    strokes = Image.merge("LA", (MASK, MASK))
    assert edit(strokes, invert_mask=True).hole.tobytes() == MASK.tobytes()
    assert edit(strokes, strokes, mask_area="opaque").object_mask.tobytes() == MASK.tobytes()
    assert edit(strokes, mask_area="transparent").hole.tobytes() == ImageOps.invert(MASK).tobytes()
    with pytest.raises(InputError, match="two ways"):
        edit(strokes)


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
        ({}, "either `mask` or `boxes`"),
        ({"mask": MASK, "box": (0, 0, 5, 5)}, "either `mask` or `boxes`"),
        ({"mask": MASK.resize((48, 48))}, "48x48 and the image 64x48"),
        ({"mask": Image.new("L", PHOTO.size, 1)}, "mask is empty"),
        ({"box": (0, 0, 64, 48), "invert_mask": True}, "mask is empty"),
        ({"box": (0, 0, 5, 5), "boxes": [(0, 0, 9, 9)]}, "either .?box.? or .?boxes"),
        ({"mask": [[0, 1]]}, "should be a path, .* not list"),
        ({"box": (64, 0, 90, 9)}, "outside the 64x48 image"),
        ({"box": (30, 0, 20, 9)}, "X1 < X2"),
        ({"mask": MASK, "object_box": (50, 0, 60, 9)}, "no pixel among those to repaint"),
        ({"mask": MASK, "object_mask": MASK, "placement": "prompt"}, "give one of them"),
        ({"mask": MASK, "prompt": "a cupboard"}, "does not name 'cup'.*placement.*prompt"),
        ({"mask": MASK, "object": " "}, "object"),
        ({"mask": MASK, "object": None, "placement": "prompt"}, "needs `object`"),
        ({"mask": MASK, "has_adapter": False, "placement": "token"}, "`placement` needs a ControlNet"),
        ({"mask": MASK, "has_adapter": False, "object_mask": MASK}, "`object_mask` needs a ControlNet"),
        ({"mask": MASK, "has_adapter": False, "control_scale": 1}, "`control_scale` needs a ControlNet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        edit(**options)
