"""What a result keeps of the text in its source: any recipe, at no greater size, and never a place."""

import html
import io
import json
import random
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from hoifast import read_settings
from hoifast.imaging import png
from hoifast.imaging.reading import read_photo
from tests.support.recipes import GRAPH, as_png

SETTINGS = read_settings(Path(__file__).parents[1] / "formats/settings-3.png")
PICTURE = Image.new("RGB", (8, 8), "teal")
COMMENT = ExifTags.Base.UserComment
PRIVATE = "48.8584", "Baker Street", "Canonikon", "SN20471"


def result_of(source):
    return png.encode(read_photo(source), SETTINGS)


def text_of(file):
    return Image.open(io.BytesIO(file)).text


def some_recipe(rng):
    words = [
        "a person",
        "(horse:1.2)",
        "馬に乗る",
        "一" * 99,
        "café",
        "🐴",
        "<lora:ink:1>",
        "a & b",
        '"sign"',
        "(lat:1.1)",
    ]
    prompt = ", ".join(rng.choices(words, k=rng.randint(1, 40)))
    as_json = json.dumps({"a tool of tomorrow": {"Prompt": prompt}}, ensure_ascii=rng.random() < 0.5)
    return rng.choice([f"{prompt}\nSteps: 20, Seed: 7", as_json, f"{prompt} --ar 2:3", json.dumps(GRAPH)])


def xmp(description):
    return (
        '<x:xmpmeta><rdf:Description exif:GPSLatitude="48.8584N" tiff:Make="Canonikon">'
        "<Iptc4xmpCore:Location>221B Baker Street, London</Iptc4xmpCore:Location>"
        f"<dc:description>{html.escape(description)}</dc:description></rdf:Description></x:xmpmeta>"
    )


def some_file(rng, recipe):
    """A camera's picture, to which some program has added `recipe`."""
    exif, info, options = Image.Exif(), PngInfo(), {"xmp": xmp("Taken in Baker Street, one evening").encode()}
    exif.update({ExifTags.Base.Make: "Canonikon", ExifTags.Base.ImageDescription: "Baker Street"})
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.8584, 0, 0)
    exif.get_ifd(ExifTags.IFD.Exif).update({0xA431: "SN20471", COMMENT: b'{"ARInfo": "Baker Street"}'})
    for name, text in {
        "Author": "Baker Street",
        "comment": "Baker Street",
        "Location": "Baker Street",
        "Model": "Canonikon",
        "exif:GPSLatitude": "48.8584",
        rng.choice(["lat", "Lon", "latlng", "Coordinates"]): "48.8584",
        "Software": rng.choice(["NovelAI", "Canonikon"]),
        "LensSerial": "SN20471",
        "Make": "Canonikon",
        "note": "GPS: 48.8584 N, 2.2945 E",
        "XML:com.adobe.xmp": options["xmp"].decode(),
    }.items():
        info.add_text(name, text, zip=rng.random() < 0.5)
    kind, place = rng.choice(["PNG", "JPEG", "WEBP"]), rng.choice(["own", "own", "comment", "tag", "xmp"])
    if place == "comment":
        mark, encoding = rng.choice(
            [(b"UNICODE\0", each) for each in ("utf-16-be", "utf-16-le", "utf-16", "utf-8")]
            + [(each, "utf-8") for each in (b"ASCII\0\0\0", bytes(8), b"")]
        )
        (exif if rng.random() < 0.3 else exif.get_ifd(ExifTags.IFD.Exif))[COMMENT] = mark + recipe.encode(
            encoding
        )
    elif place == "tag":
        tag = ExifTags.Base[rng.choice(["ImageDescription", "Model", "XPComment"])]
        exif[tag] = recipe.encode("utf-16-le" if tag.name == "XPComment" else "utf-8") + b"\0\0"
    elif place == "xmp":
        options["xmp"] = xmp(recipe).encode()
        info.add_itxt("XML:com.adobe.xmp", xmp(recipe), zip=rng.random() < 0.5)
    elif kind == "PNG":
        name = rng.choice(["parameters", "Description", "sd-metadata", "exif:UserComment", "hoifast-notes"])
        rng.choice([info.add_text, info.add_itxt])(name, recipe, zip=rng.random() < 0.5)
    else:
        kind, options["comment"] = "JPEG", recipe
    PICTURE.save(file := io.BytesIO(), kind, exif=exif, pnginfo=info, **options)
    return file.getvalue()


def test_a_recipe_in_any_chunk_or_encoding_stays_and_no_place_or_camera_does():
    for seed in range(300):
        rng = random.Random(seed)
        recipe = some_recipe(rng)
        once = result_of(some_file(rng, recipe))
        for file in once, result_of(once):
            opened = Image.open(io.BytesIO(file))
            assert any(text.startswith(recipe) for text in opened.text.values()), seed
            assert not any(each in str(opened.info) for each in PRIVATE) and not opened.getexif(), seed


def test_text_under_a_programs_own_name_stays_whatever_it_says():
    chunks = {"smproj": "AAEC/w==", "dream": "a horse -s 50", "workflow": '{"epsilon": 0.001}'}
    assert text_of(result_of(as_png(PICTURE, **chunks))).items() > chunks.items()


def test_a_position_inside_a_workflow_is_blanked():
    photo = {
        "GPSInfo": {"2": [48.0, 51.0, 30.24]},
        "a": {"latitude": 48.8584},
        "GPSLongitude": "2 deg 17' 40\" E",
    }
    kept = text_of(result_of(as_png(PICTURE, prompt=json.dumps({"0": photo} | GRAPH))))["prompt"]
    blank = {"GPSInfo": {"0": [0, 0, 0]}, "a": {"latitude": 0}, "GPSLongitude": "0 deg 0' 0\" E"}
    assert json.loads(kept) == {"0": blank} | GRAPH


@pytest.mark.parametrize("name", ["workflow", "parameters", "hoifast", "XML:com.adobe.xmp", "EXIF"])
def test_a_recipe_is_no_larger_than_it_came(name):
    info, exif, text = PngInfo(), Image.Exif(), "馬" * 20_000 + "\nSteps: 20"
    if name == "EXIF":  # UTF-8 would take half as much again
        exif[COMMENT] = b"UNICODE\0" + text.encode("utf-16-be")
    else:
        info.add_text(name, xmp(text) if "xmp" in name else text, zip=True)
    PICTURE.save(file := io.BytesIO(), "PNG", pnginfo=info, exif=exif)
    result = result_of(file)
    assert any(each.startswith(text) for each in text_of(result).values())
    assert len(result) - len(result_of(PICTURE)) < len(file.getvalue())


def test_a_plain_workflow_stays_plain_since_comfyui_reads_no_other():
    assert b"tEXtprompt\0" + json.dumps(GRAPH).encode() in result_of(
        as_png(PICTURE, prompt=json.dumps(GRAPH))
    )


def test_revised_settings_add_no_step_and_can_be_changed_back():
    for seed in range(20):
        rng = random.Random(seed)
        first = result_of(some_file(rng, some_recipe(rng)))
        picked = png.revised(read_photo(first), choices=(2, 0), job_hash="abc")
        (settings,) = png.read_history(picked)
        assert (settings.choices, settings.origin.job_hash) == ((2, 0), "abc")
        assert settings.version == png.VERSION
        as_before = {"version": SETTINGS.version, "choices": (), "job_hash": SETTINGS.origin.job_hash}
        assert png.revised(read_photo(picked), **as_before) == first


def test_settings_are_read_without_the_pixels_and_after_them():
    file = result_of(PICTURE)
    assert read_settings(file[: file.index(b"IDAT") + 6]).request == SETTINGS.request
    plain, start, end = as_png(PICTURE), file.index(b"tEXt") - 4, file.index(b"IDAT") - 4
    assert read_settings(plain[:-12] + file[start:end] + plain[-12:]).request == SETTINGS.request


def test_colours_that_a_png_states_without_a_profile_are_stated_again():
    info, stated = (
        PngInfo(),
        {b"gAMA": (100_000).to_bytes(4), b"cHRM": bytes(range(32)), b"cICP": b"\x0c\x0d\0\1"},
    )
    for kind, data in stated.items():
        info.add(kind, data)
    PICTURE.save(file := io.BytesIO(), "PNG", pnginfo=info)
    assert all(kind + data in result_of(result_of(file)) for kind, data in stated.items())
