import io
import struct
import sys

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from hoifast import InputError
from hoifast.imaging.reading import encode_lossy, read_image, read_photo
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


# How a camera stores an upright [H, W, ...] array under each EXIF orientation, from the standard's table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a[:, ::-1].swapaxes(0, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: a[::-1].swapaxes(0, 1),
}
KINDS = [  # the format, how it is saved, the modes that it holds, and the levels that it may lose
    ("PNG", {}, "1 L LA P I;16 RGB RGBA", 0),
    ("TIFF", {}, "1 L LA P I;16 RGB RGBA CMYK", 0),
    ("TIFF", {"compression": "tiff_lzw"}, "1 L LA P I;16 RGB RGBA CMYK", 0),
    ("WEBP", {"lossless": True, "exact": True}, "RGB RGBA", 0),
    ("JPEG", {"quality": 100, "subsampling": 0}, "L RGB CMYK", 5),
    ("AVIF", {"quality": 100, "subsampling": "4:4:4", "speed": 10}, "RGB RGBA", 5),
]


def in_mode(rgba, mode):
    """An image of that mode, and the RGBA array that it shows."""
    shown = rgba.copy()
    if mode in ("1", "L", "LA", "I;16"):
        shown[..., :3] = 255 * (rgba[..., :1] > 127) if mode == "1" else rgba[..., :1]
    if not mode.endswith("A"):
        shown[..., 3] = 255
    if mode == "I;16":
        return Image.fromarray(shown[..., 0] * np.uint16(257)), shown
    if mode == "P":
        colours, indices = np.unique(shown[..., :3].reshape(-1, 3), axis=0, return_inverse=True)
        image = Image.fromarray(indices.reshape(shown.shape[:2]).astype(np.uint8))
        image.putpalette(colours.tobytes())
        return image, shown
    return Image.fromarray(shown).convert(mode), shown


@pytest.mark.parametrize(
    ("kind", "options", "mode", "loss"),
    [(kind, options, mode, loss) for kind, options, modes, loss in KINDS for mode in modes.split()],
)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32), height=st.integers(1, 16), width=st.integers(2, 16))
def test_any_orientation_mode_and_format_equals_its_upright_twin(
    tmp_path_factory, kind, options, mode, loss, seed, height, width
):
    rgba = np.random.default_rng(seed).integers(0, 255, (height, width, 4), np.uint8)
    twin, path = in_mode(rgba, mode)[1], tmp_path_factory.getbasetemp() / "turned"
    for orientation, store in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        in_mode(store(rgba), mode)[0].save(path, kind, exif=exif, **options)
        with path.open("rb") as file, Image.open(path) as opened:
            for source in path, file, path.read_bytes(), opened, read_photo(path).copy():
                photo = read_photo(source)
                assert (photo.mode, photo.size) == ("RGBA" if mode.endswith("A") else "RGB", (width, height))
                assert np.abs(np.asarray(photo.convert("RGBA"), int) - twin).max() <= loss
        if orientation > 1:
            with pytest.raises(InputError, match="turned by its EXIF"):
                read_image(path, may_turn=False)


@pytest.mark.parametrize(
    "rest",
    [
        (282, 2, 3, b"72"),  # a resolution as text
        (305, 5, 1, struct.pack("<I", 38)),  # the software as a fraction
        (0x8825, 4, 1, struct.pack("<I", 46)),  # GPS data with a signed altitude
    ],
)
def test_an_exif_tag_of_an_unusual_type_does_not_matter(rest):
    def directory(*tags):
        return struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)

    tags = directory((274, 3, 1, b"\6"), rest) + struct.pack("<II", 3, 2)
    gps = directory((6, 10, 1, struct.pack("<I", 64))) + struct.pack("<ii", -12, 1)
    COLOUR.save(file := io.BytesIO(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags + gps)
    assert read_image(file).size == COLOUR.size[::-1]


def test_heic_is_read_upright_or_named(monkeypatch):
    (exif := Image.Exif())[0x0112] = 6
    stored = pillow_heif.from_pillow(Image.fromarray(STORED[6](np.asarray(COLOUR))))
    stored.save(file := io.BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    assert pixel_gap(read_image(file), COLOUR) <= 3
    with pytest.raises(InputError, match="turned by its EXIF"):
        read_image(file, may_turn=False)
    with pytest.raises(InputError, match="damaged HEIC"):
        read_image(file.getvalue()[:100])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"HEIC.*hoifast\[heic\]"):
        read_image(file)


def test_arrays_and_tensors_are_pictures():
    array = np.array(COLOUR)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    deep, learnt = array * np.uint16(257), (tensor[None] / 255).requires_grad_()
    for source in array, array / 255, array.astype(int), array.transpose(2, 0, 1), deep, tensor, learnt:
        assert pixel_gap(read_image(source), COLOUR) == 0
    assert pixel_gap(read_image((tensor / 255).bfloat16()), COLOUR) <= 1
    assert pixel_gap(read_image(Image.fromarray(GREY.astype(np.int32))), read_image(GREY)) == 0
    for source, cause in [
        (array / 127.5 - 1, "values from -1 to 1"),
        (array * 1.0, "floats from 0 to 1"),
        (array * np.nan, "values from nan"),
        (np.stack([array, array]), r"shape \[2, 12, 20, 3\]"),
        (array.astype(str), "integers or floats"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_image(source)


def profile(space, **tags):
    """A minimal ICC profile, with D50 for white."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags["wtpt"] = b"XYZ " + bytes(4) + white
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name.encode(), 132 + 12 * len(tags) + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    kinds = b"prtr" + space + (b"Lab " if space == b"CMYK" else b"XYZ ")
    header = struct.pack(">I4xI12s12x4s28x12s48x", 128 + len(table + body), 0x02100000, kinds, b"acsp", white)
    return header + table + body


def test_grey_and_cmyk_are_converted_through_their_profile():
    linear = profile(b"GRAY", kTRC=b"curv" + bytes(8))
    # A press on which any mix of C, M and Y prints the grey L* = 50, and K prints black.
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    lab = bytes([128, 128, 128, 0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + 8 * lab + 3 * ramp
    for stored, icc, shown in [
        (Image.new("L", (4, 4), 128), linear, (188, 188, 188)),  # half the light, in sRGB
        (Image.new("LA", (4, 4), (128, 9)), linear, (188, 188, 188, 9)),
        (Image.new("I;16", (4, 4), 128 * 257), linear, (188, 188, 188)),
        (Image.new("CMYK", (4, 4), (200, 0, 0, 0)), profile(b"CMYK", A2B0=table), (119, 119, 119)),
        (Image.new("L", (4, 4), 128), b"damaged", (128, 128, 128)),
    ]:
        stored.save(file := io.BytesIO(), "TIFF", icc_profile=icc)
        photo = read_photo(file)
        assert photo.getpixel((0, 0)) == pytest.approx(shown, abs=1)
        assert not photo.info


def test_a_png_with_a_large_profile_is_read():
    large = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().ljust(1_500_000, b"\0")
    COLOUR.save(file := io.BytesIO(), "PNG", icc_profile=large)
    assert read_image(file).info == {"icc_profile": large}


def test_the_callers_image_is_neither_changed_nor_shared():
    given = COLOUR.copy()
    given.info["comment"] = "mine"
    photo = read_photo(given)
    assert read_photo(photo) is photo
    photo.paste(0, (0, 0, 5, 5))
    assert (pixel_gap(given, COLOUR), given.info) == (0, {"comment": "mine"})


def test_the_colour_profile_stays_and_the_location_goes(tmp_path):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    COLOUR.save(tmp_path / "phone.jpg", icc_profile=profile, exif=exif)
    photo = read_image(tmp_path / "phone.jpg")
    assert (photo.info, len(photo.getexif())) == ({"icc_profile": profile}, 0)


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


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_a_lossy_file_keeps_a_small_profile_and_applies_a_large_one(kind):
    small = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for stored, kept in (small, small), (small.ljust(1_500_000, b"\0"), None):
        COLOUR.save(file := io.BytesIO(), "PNG", icc_profile=stored)
        written = Image.open(io.BytesIO(encode_lossy(read_image(file), kind, 90)))
        assert written.info.get("icc_profile") == kept
