"""`hoifast refine` of many pictures, with a stand-in painter."""

import errno
import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops
from PIL.PngImagePlugin import PngInfo
from safetensors.numpy import save_file

from hoifast import InputError, read_settings
from hoifast.cli import output
from hoifast.review import folder
from hoifast.review.folder import RefinedFolder
from tests.support.compare import pixel_gap
from tests.support.stand_in import contents, noise, refine
from tests.support.yolo import write_yolo

pytestmark = pytest.mark.usefixtures("stand_in")
FORMATS = Path(__file__).parents[1] / "formats"
ODD_NAMES = [
    *("a.png", "a.bmp", "A.PNG", "a-png.png", "a-refined.png", "a-refined-2.png", "a.explain.png"),
    *("-o.png", "[*] 'x'.png", "日本語.png", os.fsdecode(b"caf\xe9.png"), "two\nlines.png"),
    *(f"{'x' * 248}{number}.png" for number in (1, 10)),
    f"{'語' * 83}.png",
]


class Killed(BaseException):
    pass


def find_no_regions(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in.critic, "regions", lambda _: [])
    monkeypatch.setattr("hoifast.result.Result.repairs", ())  # the stand-in's scene has no joints to compare


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("seed", range(6))
def test_odd_names_kills_and_other_options_leave_one_current_result_for_each_picture(seed, monkeypatch):
    chance, write = random.Random(seed), output.write_file
    out, sources = chance.choice(["in", "out"]), [Path("in", name) for name in chance.sample(ODD_NAMES, 5)]
    for number, source in enumerate(sources):
        noise(source, number)
    kept, writes_left = contents("."), [0]

    def write_or_die(*arguments, **options):
        writes_left[0] -= 1
        if not writes_left[0]:
            raise Killed
        write(*arguments, **options)

    for module in output, folder:
        monkeypatch.setattr(module, "write_file", write_or_die)
    seeds = [chance.choice("01") for _ in range(3)]
    for run_seed in seeds:
        extras = ["--keep-all"] * chance.randrange(2)
        for writes_left[0] in chance.randrange(1, 9), chance.randrange(1, 9), 0:
            with suppress(Killed):
                said = refine("in", "-o", out, "--seed", run_seed, "--candidates", "2", *extras).stderr
            pictures = {file: content for file, content in contents(".").items() if file.suffix != ".json"}
            assert kept.items() <= pictures.items()
            kept = pictures
        assert "Of 5: 5 repaired, 0 left alone, 0 could not be judged, 0 failed." in said

        current = list(RefinedFolder(Path(out)).current())
        assert {read_settings(file).request.seed for file in current} == {int(run_seed)}
        corners = [
            sorted(Image.open(file).getpixel((0, 0)) for file in files) for files in (current, sources)
        ]
        assert corners[0] == corners[1]
        assert not extras or all(file.with_suffix(".round0.png").exists() for file in current)
    results = [file for file in kept.keys() - sources if ".round" not in file.name]
    assert len(results) == 5 * len(set(seeds))


@pytest.mark.parametrize("change", ["no regions", "moved", "edited"])
def test_a_later_run_replaces_the_current_result(stand_in, monkeypatch, change):
    noise("in/a.png")
    if change == "no regions":
        find_no_regions(stand_in, monkeypatch)
    refine("in", "-o", "out")
    source = Path("in").rename("moved") if change == "moved" else "in"
    if change == "edited":
        noise("in/a.png", 1)
    refine(str(source), "-o", "out", "--seed", "1")
    assert list(RefinedFolder(Path("out")).current()) == [Path("out/a-refined-2.png")]


def test_a_run_with_no_candidates_still_remembers_its_own_model_files(stand_in, monkeypatch):
    noise("in/a.png")
    Path("pose.onnx").write_text("weights")
    find_no_regions(stand_in, monkeypatch)
    refine("in", "-o", "out", "--pose-model", "pose.onnx")
    (run,) = RefinedFolder(Path("out")).current().values()
    assert run.models["pose_model"] == str(Path("pose.onnx").absolute())


def test_several_paths_are_all_pictures_and_a_last_argument_that_is_no_path_is_the_prompt():
    names = "in/a.png", "in/b.png", "more/b.png"
    for number, name in enumerate(names):
        noise(name, number)
    two = records(refine(*names[:2], "--json"))
    assert [(each["path"], each["prompt"]) for each in two] == [("a-refined.png", ""), ("b-refined.png", "")]
    three = records(refine("in", "in/a.png", "more", "a man. a horse", "-o", "out", "--json"))
    assert [Path(each["source"]) for each in three] == [Path(name).absolute() for name in names]
    assert [each["path"] for each in three[1:]] == ["out/in-b-png-refined.png", "out/more-b-png-refined.png"]
    assert {each["prompt"] for each in three} == {"a man. a horse"}
    assert records(refine("in/a.png", "--prompt", "more", "--json"))[0]["prompt"] == "more"


def test_each_file_that_is_not_refined_is_named_and_the_others_are_written():
    noise("in/a.png")
    noise("in/.hidden.png")
    noise("in/below/b.png")
    Path("in/link.png").symlink_to("nowhere")
    result = refine("in", "gone.jpg", "-o", "my results", code=1)
    assert result.stdout == "my results/a-refined.png\n"
    for text in ".hidden.png, below", "link.png cannot", "gone.jpg cannot", "2 failed", "review 'my results'":
        assert text in result.stderr


def test_a_result_is_known_by_what_made_it(stand_in):
    noise("in/a.png")
    noise("in/b-refined.png", 1)
    assert refine("in", "-o", "in").stdout.split() == ["in/a-refined.png", "in/b-refined-refined.png"]
    Path("in/a-refined.png").rename("in/best.png")
    again = refine("in", "-o", "in")
    assert again.stdout == "" and "a.png: done already, as in/best.png" in again.stderr
    assert len(stand_in.loads) == 1


def test_each_picture_is_done_with_the_loras_that_it_names_and_again_when_one_changes(stand_in, monkeypatch):
    def train(seed):
        down, up = np.random.default_rng(seed).random((2, 2, 2), np.float32)
        save_file(
            {"lora_unet_x.lora_down.weight": down, "lora_unet_x.lora_up.weight": up}, "in/ink.safetensors"
        )

    (recipe := PngInfo()).add_text("parameters", "a horse <lora:ink:0.5>\nSteps: 20, Seed: 1")
    noise("in/a.png", pnginfo=recipe)
    noise("in/b.png", 1)
    refine("in", "-o", "out")
    for seed in 0, 1:
        train(seed)
        assert refine("in", "-o", "out", "--lora-dir", "in").stdout == f"out/a-refined-{seed + 2}.png\n"
        assert [(lora.name, lora.scale) for lora in stand_in.loads[-1]["loras"]] == [("ink", 0.5)]
    runs = RefinedFolder(Path("out")).current()
    assert {file.name: len(run.models["loras"]) for file, run in runs.items()} == {
        "a-refined-3.png": 1,
        "b-refined.png": 0,
    }

    def refuse_loras(**options):
        if options["loras"]:
            raise InputError("the LoRA matches nothing")
        return stand_in.load(**options)

    monkeypatch.setattr("hoifast.cli.refine_run.load_pipeline", refuse_loras)
    result = refine("in", "-o", "other", "--lora-dir", "in", code=1)
    assert result.stdout == "other/b-refined.png\n" and "a.png: the LoRA matches nothing" in result.stderr


def test_regions_come_from_a_yolo_export_and_another_one_gives_other_results():
    noise("in/a.png", size=(64, 64))
    for box in (4, 4, 20, 20), (30, 30, 60, 60):
        write_yolo(Path("hands.onnx"), [(*box, 0.9, 0)])
        result = refine("in", "-o", "out", "--regions", "hands.onnx").stdout.strip()
        assert ImageChops.difference(Image.open(result), Image.open("in/a.png")).getbbox() == box


def test_a_missing_file_is_written_again_under_its_name():
    noise("in/a.png")
    refine("in", "-o", "out", "--keep-all")
    whole = {file: content for file, content in contents("out").items() if file.suffix == ".png"}
    for lost in whole:
        lost.unlink()
        assert refine("in", "-o", "out", "--keep-all").stdout == "out/a-refined.png\n"
        assert {file: file.read_bytes() for file in Path("out").glob("*.png")} == whole


def test_a_run_that_another_overtakes_writes_nothing_twice(stand_in, monkeypatch):
    noise("in/a.png")
    noise("in/b.png", 1)

    def let_another_run(*arguments, **options):
        monkeypatch.delattr(stand_in, "submit_refine")
        refine("in", "-o", "out")
        return stand_in.submit_refine(*arguments, **options)

    stand_in.submit_refine = let_another_run
    refine("in", "-o", "out")
    assert sorted(file.name for file in Path("out").glob("*.png")) == ["a-refined.png", "b-refined.png"]


def test_a_full_disk_names_the_file_and_the_remedy(monkeypatch):
    def fsync(_file):
        raise OSError(errno.ENOSPC, "No space left on device")

    noise("in/a.png")
    monkeypatch.setattr(os, "fsync", fsync)
    error = refine("in/a.png", code=1).stderr.splitlines()[-1]
    assert "a-refined.png cannot be written: No space left on device: free some space" in error
    assert os.listdir() == ["in"]  # noqa: PTH208


def test_a_folder_of_release_0_3_0_is_done_for_its_own_options_alone():
    shutil.copytree(FORMATS / "refined-0", "old")
    options = ["old", "-o", "old", "--steps", "2", "--candidates", "2", "--rounds", "1"]
    assert "1 of 1 pictures are done" in refine(*options, "--explain").stderr
    assert refine(*options, "--seed", "1").stdout == "old/a-refined-2.png\n"
    assert pixel_gap(Image.open("old/a-refined.png"), Image.open("old/a.png")) == 0
