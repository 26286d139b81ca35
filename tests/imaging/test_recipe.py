"""Recipes in the forms in which A1111 and ComfyUI store them."""

import io
import json
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from hoifast.imaging.reading import read_photo
from hoifast.imaging.recipe import Recipe, parse_a1111, parse_comfyui, read_recipe, stored_prompts
from tests.support.recipes import A1111, GRAPH, as_png, node


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a1111_recipes_are_read_from_text_chunks_and_exif(kind):
    image, exif = Image.new("RGB", (8, 8)), Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + A1111.encode("utf-16-be")
    image.save(file := io.BytesIO(), kind, exif=exif)
    source = as_png(image, parameters=A1111) if kind == "PNG" else file
    fields = {"Steps": "20", "Sampler": "Euler a", "Seed": "7", "Lora hashes": 'ink: 0a1b, "x": 2c'}
    expected = Recipe(
        "a person riding a (horse:1.3),\n馬 <lora:ink:0.8>",
        "blurry,\nextra arms",
        fields | {"Size": "512x768"},
    )
    assert read_recipe(source) == read_recipe(read_photo(source)) == expected


def test_the_prompts_of_a_picture_are_those_of_its_last_edit():
    ours = Image.open(Path(__file__).parents[1] / "formats/settings-2-inpaint.png")
    edited = as_png(ours, parameters="a cat\nSteps: 2", hoifast=ours.info["hoifast"])
    assert stored_prompts(edited) == (ours.info["parameters"].splitlines()[0], "")
    assert stored_prompts(as_png(ours, parameters="a cat\nSteps: 2", hoifast="{")) == ("a cat", "")
    assert stored_prompts(as_png(ours)) is None


def test_either_a1111_prompt_may_be_missing():
    assert parse_a1111("Negative prompt: blurry\nSteps: 2") == Recipe("", "blurry", {"Steps": "2"})
    assert parse_a1111("a horse\r\nSteps: 2") == Recipe("a horse", "", {"Steps": "2"})


def test_comfyui_prompts_are_those_of_the_sampler_that_made_the_scene():
    image, exif = Image.new("RGB", (8, 8)), Image.Exif()
    exif[ExifTags.Base.Model] = f"prompt:{json.dumps(GRAPH)}"
    image.save(webp := io.BytesIO(), "WEBP", exif=exif)
    for source in as_png(image, prompt=json.dumps(GRAPH)), webp:
        assert read_recipe(source) == Recipe("a person riding a horse", "blurry")
    assert parse_comfyui(json.dumps(GRAPH | {"2": node("VAEEncode")})) == Recipe("sharp details", "")


@pytest.mark.parametrize(
    "text",
    ["", "a horse", "[1]", '{"1": 2}', "[" * 100_000, json.dumps({"1": node("KSampler", positive=["1", 0])})],
    ids=lambda text: text[:9],
)
def test_other_text_is_no_recipe(text):
    assert read_recipe(as_png(Image.new("RGB", (8, 8)), prompt=text, parameters=text)) is None
