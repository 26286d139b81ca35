import json
from pathlib import Path

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hoifast import InputError, read_settings
from tests.support.pipelines import PROMPT

STORED = Path(__file__).parents[1] / "formats"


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
    assert fields.startswith(
        f"Steps: 2, Sampler: DDIM, CFG scale: 7.5, Seed: 4, Size: 64x64, Model: {tiny_folder.name},"
    )
    assert str(tiny_folder.parent) not in str(text)


@pytest.mark.parametrize("name", ["settings-1.png", "settings-2.png", "settings-2-inpaint.png"])
def test_every_version_opens_whole(name):
    def part_of(opened, stored):
        if isinstance(stored, dict):
            return {key: part_of(opened[key], value) for key, value in stored.items()}
        return opened

    stored = json.loads(Image.open(STORED / name).text["hoifast"])
    assert part_of(read_settings(STORED / name).model_dump(mode="json"), stored) == stored


def test_version_1_asks_for_no_approximation():
    request = read_settings(STORED / "settings-1.png").request
    assert (request.fast, request.guidance.merge_degraded, request.guidance.guided_share) == (False, False, 1)


def test_pictures_with_no_settings_or_newer_ones_say_so(tmp_path):
    image, newer = Image.new("RGB", (1, 1)), PngInfo()
    newer.add_text("hoifast", '{"version": 999}')
    for info, says in (None, "no hoifast settings"), (newer, "upgrade hoifast"):
        image.save(tmp_path / "image.png", pnginfo=info)
        with pytest.raises(InputError, match=says):
            read_settings(tmp_path / "image.png")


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
