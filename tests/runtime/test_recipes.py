"""`refine` follows the recipe in a picture."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image

from hoifast import Pipeline, read_settings
from tests.support.recipes import GRAPH, as_png, node

PICTURE = Image.effect_noise((128, 128), 40).convert("RGB")
PROMPT = "a person riding a horse"


def load(**options):
    return Pipeline.load("mini", device="cpu", engine="torch", **options)


@pytest.fixture(scope="module")
def mini():
    return load()


def refined(pipe, source, *prompt, **options):
    return pipe.refine(
        source, *prompt, seed=0, box=(9, 9, 50, 50), resample_steps=2, candidates=1, rounds=1, **options
    )


def stored(fields, prompt=PROMPT):
    return as_png(PICTURE, parameters=f"{prompt}\nSteps: 20, {fields}")


def test_a_stored_scale_and_clip_skip_do_what_the_options_do(mini):
    source = stored("CFG scale: 9, Clip skip: 2, Model: toon")
    result, plain = refined(mini, source), refined(mini, PICTURE, PROMPT, guidance_scale=9)
    with load(clip_skip=2) as skipping:
        expected = refined(skipping, PICTURE, PROMPT, guidance_scale=9)
    assert result.image.tobytes() == expected.image.tobytes() != plain.image.tobytes()
    assert (read_settings(result.to_png()).origin.clip_skip, plain.origin.clip_skip) == (2, None)
    assert sum("another model, toon" in line for line in result.warnings) == 1
    with load(clip_skip=1) as overriding:
        assert (
            refined(overriding, stored("CFG scale: 3, Clip skip: 2"), guidance_scale=9).image.tobytes()
            == plain.image.tobytes()
        )


def test_settings_that_this_model_cannot_use_are_left(mini):
    result = mini.refine(
        stored("CFG scale: 1, Clip skip: 12, Model: turbo", "a person <lora:ink:1>"), rounds=0
    )
    assert (result.request.guidance_scale, result.origin.clip_skip) == (7.5, None)
    assert [sum(words in line for line in result.warnings) for words in ("CLIP skip of 12", "ink")] == [1, 1]


def test_its_own_picture_is_refined_with_its_own_sampler_and_no_warning(mini):
    made = mini.generate("a person", sampler="euler-trailing", steps=2, rounds=0)
    result = mini.refine(made.to_png(), rounds=0)
    assert (result.request.sampler, result.request.guidance_scale) == ("euler-trailing", 0)
    assert not result.warnings


def test_the_prompts_are_those_of_the_last_edit(mini):
    ours = Image.open(Path(__file__).parents[1] / "formats/settings-2-inpaint.png").info
    for settings, prompt in (ours["hoifast"], ours["parameters"].splitlines()[0]), ("{", "a cat"):
        source = as_png(PICTURE, parameters="a cat\nSteps: 2", hoifast=settings)
        assert mini.refine(source, rounds=0).request.prompt == prompt


AREA = {"4": node("ConditioningSetArea", conditioning=["8", 0], x=64, width=64)}


@pytest.mark.parametrize(
    ("chunks", "words"),
    [
        ({"prompt": json.dumps(GRAPH | AREA)}, "prompts for single people or areas"),
        ({"prompt": json.dumps(GRAPH | {"6": node("TextGenerate", seed=1)})}, "could not be read"),
        ({"parameters": "a horse, " * 1500 + "\nSteps: 20"}, "could not be read"),
        ({"parameters": "a horse BREAK a cat\nSteps: 2, RP Active: True"}, "single people or areas"),
        ({"parameters": "a horse"}, "could not be read"),
    ],
)
def test_a_prompt_that_is_not_used_is_reported(mini, chunks, words):
    result = mini.refine(as_png(PICTURE, **chunks), rounds=0)
    assert "sharp" not in result.request.prompt and "horse" not in result.request.prompt
    assert sum(words in line for line in result.warnings) == 1


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_the_loss_of_an_animations_other_frames_is_reported(mini, kind):
    PICTURE.save(file := io.BytesIO(), kind, save_all=True, append_images=[PICTURE.rotate(90)])
    first = mini.refine(file, "a person", rounds=0)
    painted = mini.inpaint(file, "a person", box=(9, 9, 50, 50), steps=1)
    again = mini.refine(first.to_png(), rounds=0)
    assert ["several frames" in " ".join(each.warnings) for each in (first, painted, again)] == [
        True,
        True,
        False,
    ]
