"""Masks as people save them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from hoifast import InputError
from hoifast.imaging.masks import read_mask

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (16, 16, 48, 32))
REST, INSIDE = ImageOps.invert(MASK), np.asarray(MASK) > 0
LINE_ART = Image.new("RGB", PHOTO.size, "white")
ImageDraw.Draw(LINE_ART).ellipse((2, 2, 61, 45), outline="black", width=2)


def with_alpha(picture, alpha):
    picture = picture.convert("RGB")
    picture.putalpha(alpha)
    return picture


def coloured(colour, background="black", mask=MASK):
    return ImageOps.colorize(mask, background, colour)


def indexed(labels, palette):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(palette)
    return image


FORMS = {
    "bits.png": MASK.convert("1"),
    "palette.png": MASK.convert("RGB").quantize(2),
    "deep.png": Image.fromarray(INSIDE * np.uint16(65535)),
    "lossy.jpg": MASK.convert("RGB"),
    "cmyk.jpg": MASK.convert("CMYK"),
    "opaque.png": MASK.convert("RGBA"),
    "half opaque.png": with_alpha(MASK, 100),
    "label 1.png": Image.fromarray(INSIDE * np.uint8(1)),
    "deep label 1.png": Image.fromarray(INSIDE * np.uint16(1)),
    "label 26001.tiff": Image.fromarray(INSIDE * np.int32(26001)),
    "labelme.png": indexed(INSIDE, [0, 0, 0, 128, 0, 0]),
    "darkest blue.png": coloured((0, 0, 1)),
    "viridis.png": coloured((253, 231, 36), (68, 1, 84)),
    "erased to transparent black.png": with_alpha(REST, REST),
    "with a transparent margin.png": with_alpha(
        ImageOps.expand(MASK.crop((2, 2, 62, 46)), 2, 255), ImageOps.expand(Image.new("L", (60, 44), 255), 2)
    ),
    "hole in black.png": with_alpha(Image.new("L", MASK.size), REST),
    "hole in white.png": with_alpha(Image.new("L", MASK.size, 255), REST).convert("LA"),
    "hole in the photo.webp": with_alpha(PHOTO, REST),
    "hole in line art.png": with_alpha(LINE_ART, REST),
    "double.tiff": MASK.resize((128, 96), Image.Resampling.NEAREST),
    "half.png": MASK.reduce(2),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_form_of_a_mask_marks_the_same_pixels(tmp_path, name):
    FORMS[name].save(path := tmp_path / name)
    assert read_mask(path, PHOTO).tobytes() == MASK.tobytes()


def test_arrays_and_tensors_are_masks():
    tensor = torch.from_numpy(INSIDE)
    for mask in INSIDE, INSIDE * 1, INSIDE * 0.9, INSIDE[..., None] * 255, tensor, tensor[None, None].half():
        assert read_mask(mask, PHOTO).tobytes() == MASK.tobytes()


def test_a_soft_edge_counts_from_half_way_in_any_colour():
    soft = MASK.filter(ImageFilter.GaussianBlur(1.5))
    coloured("red", mask=soft).save(lossy := io.BytesIO(), "JPEG")
    for mask in soft, lossy, coloured("blue", mask=soft), with_alpha(PHOTO, ImageOps.invert(soft)):
        marked = np.asarray(read_mask(mask, PHOTO)) > 0
        assert marked[np.asarray(soft) > 160].all()
        assert not marked[np.asarray(soft) < 90].any()


@pytest.mark.parametrize("photo", [PHOTO, LINE_ART], ids=["photo", "line art"])
def test_a_picture_erased_to_its_edge_or_nearly_whole_means_what_was_erased(photo):
    for box in (0, 40, 64, 48), (0, 8, 64, 48):
        erased = Image.new("L", photo.size)
        erased.paste(255, box)
        assert read_mask(with_alpha(photo, ImageOps.invert(erased)), photo).tobytes() == erased.tobytes()


@pytest.mark.parametrize(
    "strokes",
    [
        with_alpha(MASK, MASK),
        with_alpha(Image.new("L", MASK.size), MASK),
        with_alpha(coloured("red"), MASK.point(lambda level: level // 3)),
        with_alpha(coloured("red", "green", MASK.rotate(90)), MASK),
    ],
    ids=["white", "black", "faint red", "two colours"],
)
@pytest.mark.parametrize("photo", [PHOTO, LINE_ART], ids=["photo", "line art"])
def test_strokes_on_a_transparent_layer_are_refused_unless_the_caller_chooses(strokes, photo):
    with pytest.raises(InputError, match=r"mask_area='opaque'.*mask_area='transparent'"):
        read_mask(strokes, photo)
    assert read_mask(strokes, photo, area="opaque").tobytes() == MASK.tobytes()
    assert read_mask(strokes, photo, area="transparent").tobytes() == REST.tobytes()
    assert read_mask(strokes, photo, strict=False).tobytes() == REST.tobytes()


def test_a_mask_that_marks_several_things_is_refused():
    labels = INSIDE * 1
    labels[:4] = 2
    voc = indexed(labels, [0, 0, 0, 128, 0, 0, 224, 224, 192])
    for mask in labels, labels.astype(np.uint16) * 300, voc, coloured("pink", "white"), PHOTO:
        with pytest.raises(InputError, match="the object mask has several colours or labels") as refusal:
            read_mask(mask, PHOTO, name="object_mask")
        assert refusal.value.field == "object_mask"
