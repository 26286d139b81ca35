import numpy as np
import pytest
from PIL import Image, ImageCms

from hoifast import InputError
from hoifast.imaging.reading import read_image
from tests.support.compare import pixel_gap

GREY = np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)
COLOUR = Image.fromarray(np.stack([GREY, GREY[::-1], 255 - GREY], -1))


@pytest.mark.parametrize(
    ("name", "stored", "twin"),
    [
        ("rgba.png", COLOUR.convert("RGBA"), COLOUR),
        ("cmyk.tiff", COLOUR.convert("CMYK"), COLOUR),
        ("lossless.webp", COLOUR, COLOUR),
        ("palette.png", COLOUR.quantize(), COLOUR.quantize().convert("RGB")),
        ("grey.png", Image.fromarray(GREY), Image.fromarray(GREY).convert("RGB")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), Image.fromarray(GREY).convert("RGB")),
        ("deep.tiff", Image.fromarray(GREY.astype(np.uint16) * 257), Image.fromarray(GREY).convert("RGB")),
        ("clear.png", Image.new("RGBA", (4, 4), (9, 9, 9, 0)), Image.new("RGB", (4, 4), "white")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_form_reads_as_its_rgb_twin(tmp_path, name, stored, twin):
    stored.save(tmp_path / name, lossless=True)
    picture = read_image(tmp_path / name)
    assert picture.mode == "RGB"
    assert pixel_gap(picture, twin) == 0


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_a_turned_photo_is_read_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOUR.transpose(Image.Transpose.ROTATE_90).save(
        path := tmp_path / f"turned.{suffix}", exif=exif, lossless=True
    )
    for source in path, Image.open(path):
        assert pixel_gap(read_image(source), COLOUR) == 0
    with pytest.raises(InputError, match="turned by its EXIF"):
        read_image(path, may_turn=False)


def test_the_colour_profile_stays_and_the_location_goes(tmp_path):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    COLOUR.save(tmp_path / "phone.jpg", icc_profile=profile, exif=exif)
    assert read_image(tmp_path / "phone.jpg").info == {"icc_profile": profile}


def test_what_cannot_be_read_is_named(tmp_path):
    COLOUR.resize((200, 200)).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("no picture")
    Image.new("1", (10_001, 10_000)).save(tmp_path / "large.png")
    Image.new("1", (20_000, 10_000)).save(tmp_path / "huge.png")
    Image.new("F", (4, 4)).save(tmp_path / "float.tiff")
    causes = {
        "cut.jpg": "truncated",
        "text.png": "known format",
        "missing.png": "No such file",
        "large.png": "100 megapixels",
        "huge.png": "100 megapixels",
        "float.tiff": "floating-point",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)
