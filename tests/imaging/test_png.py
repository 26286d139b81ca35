import io
import json
from pathlib import Path

import pytest
from PIL import Image

from hoifast import InputError, Pipeline, Request, read_history, read_settings
from hoifast.imaging.recipe import parse_a1111, read_recipe
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT
from tests.support.recipes import A1111, GRAPH, as_png

STORED = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def mini():
    return Pipeline.load("mini", device="cpu", engine="torch")


def test_the_settings_make_the_image_again(pipe, tmp_path):
    options = {"sampler": "euler-a", "width": 72, "guidance": {"pose_scale": 9, "contour_points": None}}
    result = pipe.generate('馬, "quoted"\nSteps: 1', steps=3, rounds=1, **options)
    result.save(tmp_path / "image.png", round=-1)
    settings = read_settings(tmp_path / "image.png")
    assert (settings.request, settings.round) == (result.request, 1)
    again = pipe.generate(settings.request).rounds[settings.round].image
    assert again.tobytes() == Image.open(tmp_path / "image.png").tobytes()


def test_a1111_gets_its_parameters_and_nobody_gets_a_local_path(pipe, tiny_folder, tmp_path):
    pipe.generate(PROMPT, negative_prompt="blurry", seed=4, steps=2, rounds=0).save(tmp_path / "image.png")
    text = Image.open(tmp_path / "image.png").text
    prompt, negative, fields = text["parameters"].split("\n")
    assert (prompt, negative) == (PROMPT, "Negative prompt: blurry")
    assert fields.startswith("Steps: 2, Sampler: DDIM, CFG scale: 7.5, Seed: 4, Size: 64x64, Model hash: ")
    assert f", Model: {tiny_folder.name}," in fields
    assert str(tiny_folder.parent) not in str(text)


@pytest.mark.parametrize("name", sorted(file.name for file in STORED.glob("settings-*.png")))
def test_every_version_opens_whole(name):
    def part_of(opened, stored):
        if isinstance(stored, dict):
            return {key: part_of(opened[key], value) for key, value in stored.items()}
        return opened

    stored = json.loads(Image.open(STORED / name).text["hoifast"])
    assert part_of(read_settings(STORED / name).model_dump(mode="json"), stored) == stored


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_picture_from_before_the_cheap_schedule_repeats_its_own_round(version):
    stored = json.loads(Image.open(STORED / f"settings-{version}.png").text["hoifast"])
    stored["request"]["method"] = "pibg+resample"
    stored["request"]["guidance"].pop("guided_share", None)
    request = read_settings(as_png(Image.new("RGB", (1, 1)), hoifast=json.dumps(stored))).request.resolved()
    assert request.guidance.step_weights(50) == [1] * 50
    assert request.guidance.merge_degraded == stored["request"]["guidance"].get("merge_degraded", False)


def test_pictures_with_no_settings_or_newer_or_damaged_ones_say_so():
    image, sound = Image.new("RGB", (1, 1)), Image.open(STORED / "settings-2.png").text["hoifast"]
    damaged = [sound[:-9], sound.replace("origin", "x"), sound.replace("seed", "x"), "[]", "7", "[" * 100_000]
    for source, says in [
        (as_png(image), "no hoifast settings"),
        (as_png(image, hoifast='{"version": 999}'), "upgrade hoifast"),
        *((as_png(image, hoifast=text), "settings in the image are damaged") for text in damaged),
        (STORED / "missing.png", "No such file"),
    ]:
        with pytest.raises(InputError, match=says):
            read_settings(source)


def test_edits_add_their_settings_to_the_recipe_that_made_a_picture(mini):
    made = mini.generate(PROMPT, seed=1, steps=1, rounds=0)
    painted = mini.inpaint(made.to_png(), "a person holding a cup", box=(9, 9, 50, 50), steps=1)
    refined = mini.refine(painted.to_png(), rounds=0)
    assert refined.request.prompt == "a person holding a cup"
    history = read_history(final := refined.to_png())
    assert [each.origin.task for each in history] == ["generate", "inpaint", "refine"]
    assert [each.request.seed for each in history] == [made.seed, painted.seed, refined.seed]
    assert read_settings(final) == history[-1]
    assert read_recipe(final).prompt == PROMPT
    assert read_recipe(final).fields.items() > read_recipe(made.to_png()).fields.items()


@pytest.mark.parametrize(
    "chunks",
    [
        {"parameters": A1111},
        {"prompt": json.dumps(GRAPH), "workflow": '{"nodes": ["馬"]}'},
        {"parameters": '{"prompt": "a horse"}', "fooocus_scheme": "fooocus", "hoifast": "{"},
    ],
    ids=["A1111", "ComfyUI", "Fooocus, and damaged settings"],
)
def test_another_programs_recipe_outlives_a_repair(mini, chunks):
    source = as_png(Image.new("RGB", (128, 128)), Comment="taken at home", **chunks)
    refined = mini.refine(source, "a person", box=(9, 9, 50, 50), steps=1, candidates=1)
    text = Image.open(io.BytesIO(refined.to_png(round=-1))).text
    assert json.loads(text.pop("hoifast"))["request"]["prompt"] == "a person"
    if chunks.get("parameters") == A1111:
        before, after = parse_a1111(A1111), parse_a1111(text["parameters"])
        assert parse_a1111(after.fields.pop("HOI refine")).prompt == "a person"
        assert (after, text.keys()) == (before, {"parameters"})
        assert text["parameters"].endswith("\nTemplate: a __person__")
    else:
        assert text == {name.replace("hoifast", "hoifast-0"): value for name, value in chunks.items()}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(pipe, tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    result = pipe.generate(PROMPT, steps=1, rounds=0)
    (path := tmp_path / "image.png").write_bytes(b"old")
    with pytest.raises(FileExistsError):
        result.save(path, replace=False)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        result.save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


def test_an_older_resampled_picture_says_that_its_repair_differs():
    stored = json.loads(Image.open(STORED / "settings-3.png").text["hoifast"])
    for version, method, says in (3, "resample", True), (3, "pibg", False), (4, "resample", False):
        text = json.dumps(stored | {"version": version, "request": stored["request"] | {"method": method}})
        notes = read_settings(as_png(Image.new("RGB", (1, 1)), hoifast=text)).request.repeats.notes
        assert any("repair may differ" in note for note in notes) == says


def test_a_guided_picture_of_version_3_repeats_its_exact_round(mini):
    """Release 0.3.0 made it, with the default method, whose round is now an approximation."""
    stored = STORED / "settings-3-guided.png"
    request = read_settings(stored).request
    today = Request(request.prompt, seed=request.seed, steps=request.steps, rounds=1)
    exact, cheap = (mini.generate(each).rounds[1].image for each in (request, today))
    assert pixel_gap(exact, Image.open(stored)) <= 1 < pixel_gap(cheap, Image.open(stored))


def test_what_is_written_today_has_the_keys_of_its_versions_fixture(mini):
    def keys(stored):
        return {key: isinstance(value, dict) and keys(value) for key, value in stored.items()}

    written = mini.generate(PROMPT, steps=1, rounds=0).to_png()
    files = io.BytesIO(written), STORED / f"settings-{read_settings(written).version}.png"
    today, fixture = (json.loads(Image.open(file).text["hoifast"]) for file in files)
    assert keys(today) == keys(fixture)


def test_version_4_keeps_both_steps_and_a_persons_choice():
    made, refined = read_history(STORED / "settings-4.png")
    assert (made.request.guidance.guided_steps, made.request.guidance_rescale) == (15, 0.3)
    assert (refined.outcome, refined.choices) == ("repaired", (2,))
    assert "A person chose" in refined.request.repeats.notes[0]
