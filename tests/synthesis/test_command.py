"""The whole command, on mini's model, segmenter and scenes."""

import json
import os
import signal
from functools import partial

import psutil
import pytest
from click.testing import CliRunner
from PIL import Image

from hoifast import read_settings
from hoifast.boxes import iou, union
from hoifast.cli import main
from hoifast.data.hico import read_hico
from hoifast.synthesis.run import synthesize
from hoifast.synthesis.settings import Settings
from tests.evaluation.helpers import write_clip
from tests.support.compare import pixel_gap
from tests.support.ray import local_cluster  # noqa: F401
from tests.synthesis.stand_ins import content, ledger
from tools.mini.long_tail import write_long_tail
from tools.mini.render.interactions import INTERACTIONS

COUNT, STEPS = 16, 6


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    write_long_tail(folder := tmp_path_factory.mktemp("scenes"), (16, 16, 16, 1, 1, 16))
    return folder


def hoifast(scenes, *arguments, code=0):
    usual = ["--annotations", scenes / "trainval_hico.json", "--images", scenes / "images", "--model", "mini"]
    usual += ["--device", "cpu", "--steps", STEPS, "--count", COUNT]
    result = CliRunner().invoke(main, ["synthesize", *map(str, [*usual, *arguments])], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def made(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    return folder, hoifast(scenes, "-o", folder, "--json")


def test_the_rare_categories_gain_the_most_and_are_labelled_where_they_were_painted(scenes, made):
    folder, _ = made
    sources = {image.name: image for image in read_hico(scenes / "trainval_hico.json")}
    images = read_hico(folder / "annotations/trainval_hico.json")
    accepted = [record for record in ledger(folder) if record["verdict"] == "accepted"]
    assert len(images) == len(accepted) == COUNT > len(ledger(folder)) / 2
    rare = sum(image.pairs[0].category.id in (494, 578) for image in images)  # 2 of the 66 scenes
    assert rare > COUNT / 2
    for image, record in zip(images, accepted, strict=True):
        source, (*_, person, thing) = sources[record["source"]], record["boxes"]
        assert image.pairs[0].category.id == record["category_id"] and record["scores"]["verb"] >= 0.2
        assert {pair.category for pair in image.pairs} in [set(each.categories) for each in INTERACTIONS]
        assert iou(union(image.pairs[0].person, image.pairs[0].object), union(person, thing)) > 0.5
        new, old = (
            Image.open(folder / "images/train2015" / image.name),
            Image.open(scenes / "images" / source.name),
        )
        assert pixel_gap(new, old) > 100
        for box in record["boxes"]:
            new.paste(old.crop(box), tuple(map(int, box)))
        assert pixel_gap(new, old) == 0


def test_each_image_records_its_source_seed_and_settings(made):
    folder, result = made
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["source"] for line in lines] == [each["source"] for each in ledger(folder) if "made" in each]
    for line in lines:
        assert {"engine", "model_path", "timings", "warnings"} <= set(line)
        request = read_settings(line["path"]).request
        assert (request.seed, request.prompt, request.steps) == (line["seed"], line["prompt"], STEPS)
    assert f"Accepted {COUNT} of {len(ledger(folder))} candidates" in result.stderr
    assert not any(str(folder.parent).encode() in data for data in content(folder).values())


@pytest.mark.usefixtures("local_cluster")
def test_two_ray_workers_make_what_one_process_does_though_one_is_killed(scenes, made, out):
    def kill_one(killed, outcome, tally):
        if tally.accepted == 3 and not killed:
            workers = [each for each in psutil.Process().children(recursive=True) if "Worker" in each.name()]
            assert len(workers) == 2
            killed.append(workers[0].pid)
            os.kill(*killed, signal.SIGKILL)

    source, killed = (scenes / "instances_train2015.json", scenes / "images"), []
    options = {"model": "mini", "batch_size": 1, "progress": partial(kill_one, killed)}
    synthesize(*source, out, COUNT, Settings(inpainting={"steps": STEPS}), ray="local", workers=2, **options)
    assert killed
    ours, theirs = content(out), content(made[0])
    assert sorted(ours) == sorted(theirs)
    for name in ours:
        if name.endswith(".png"):
            assert pixel_gap(Image.open(out / name), Image.open(made[0] / name)) <= 1  # another batch size
    annotations = "annotations/trainval_hico.json"
    assert read_hico(out / annotations) == read_hico(made[0] / annotations)
    assert [each["verdict"] for each in ledger(out)] == [each["verdict"] for each in ledger(made[0])]


@pytest.mark.usefixtures("local_cluster")
def test_sample_makes_the_same_images_on_ray(tmp_path):
    usual = ["sample", "--model", "mini", "--device", "cpu", "--method", "plain", "-n", "1", "--steps", "2"]
    for name, flags in ("here", []), ("ray", ["--ray"]):
        result = CliRunner().invoke(
            main, [*usual, "-o", str(tmp_path / name), *flags], catch_exceptions=False
        )
        assert (result.exit_code, "Ray worker on CPUs" in result.stderr) == (0, bool(flags))
    here, there = (sorted((tmp_path / name).rglob("*.png")) for name in ("here", "ray"))
    assert len(here) == 6
    assert all(pixel_gap(*map(Image.open, pair)) <= 1 for pair in zip(here, there, strict=True))


def test_token_placement_falls_back_where_the_prompt_is_cut_before_the_object(scenes, out):
    """A plain prompt is cut at mini's 24 tokens, and "riding, sitting on and straddling" takes most."""
    settings = Settings(
        placement="token", sampling="uniform", inpainting={"steps": STEPS, "prompt_syntax": "plain"}
    )
    outcomes = []
    source = scenes / "trainval_hico.json", scenes / "images"
    synthesize(*source, out, 6, settings, model="mini", progress=lambda outcome, _: outcomes.append(outcome))
    used = {(each.details["object"], each.details["placement"]) for each in outcomes if each.details}
    assert ("bicycle", "prompt") in used
    assert {placement for name, placement in used if name != "bicycle"} == {"token"}


def test_giving_everything_up_is_a_failure_with_a_summary(scenes, out):
    result = hoifast(
        scenes, "-o", out, "--rare-below", 2, "--give-up", 1, "--object-score", 1, "--steps", 1, code=1
    )
    assert result.stderr.count("Gave up hold ") == 2
    assert "every category was given up at 0 of 16" in result.stderr.splitlines()[-1]
    assert (out / "summary.html").exists()


def test_sigterm_leaves_annotations_for_every_image_and_clip_only_records(scenes, tmp_path, out, monkeypatch):
    """The CLIP has random weights."""

    def terminate_at_the_third(_, label, done, total):
        if done == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    write_clip(tmp_path / "clip")
    monkeypatch.setattr("hoifast.cli.console.Display.count", terminate_at_the_third)
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray sets its own
    try:
        hoifast(scenes, "-o", out, "--scorer", tmp_path / "clip", "--batch-size", 2, code=1)
    finally:
        signal.signal(signal.SIGTERM, before)
    entries = json.loads((out / "annotations/trainval_hico.json").read_text())
    assert [each["file_name"] for each in entries] == sorted(p.name for p in out.glob("images/*/*"))
    assert len(entries) == 3 and all(0 <= each["synthesis"]["scores"]["verb"] <= 1 for each in entries)


def test_pairs_that_cannot_be_used_are_counted(scenes, tmp_path):
    entries = json.loads((scenes / "trainval_hico.json").read_text())
    entries[0]["hoi_annotation"][0]["object_id"] = 9
    (path := tmp_path / "pairs.json").write_text(json.dumps(entries))
    assert "1 of the 130 pairs" in hoifast(scenes, "--dry-run", "--annotations", path).stderr


def test_a_dry_run_prints_the_plan_and_writes_nothing(scenes, out, monkeypatch):
    monkeypatch.setattr("hoifast.pipeline.Pipeline.load", pytest.fail)
    plan = json.loads(hoifast(scenes, "-o", out, "--dry-run", "--json", "--count", 1000).stdout)
    assert (plan["sources"], plan["missing"]) == (66, [])
    rare = {row["object"]: (row["images"], row["photos"]) for row in plan["categories"] if row["pairs"] == 1}
    assert rare["umbrella"] == (50, 1)  # no other photo has one
    assert rare["sports ball"][0] > 500 and rare["sports ball"][1] == 17
    assert (plan["images"], plan["most_per_photo"]) == (1000, 50)
    table = hoifast(scenes, "--dry-run", "--images", out).stdout.splitlines()
    assert table[1].split()[:5] == ["494", "hold", "sports", "ball", "1"]
    assert "16 images in 10 categories will rest on" in table[-2] and "66 of the 66 photos" in table[-1]
    assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--annotations", "nothing.json"], "nothing.json cannot be read"),
        (["--images", "."], "66 of the 66 photos"),
        (["--steps", 0], "steps should be"),
        (["--person-score", 2], "--person-score should be"),
        (["--adapter", "none", "--placement", "token"], "needs a ControlNet"),
        (["--adapter", "none", "--control-scale", 1], "needs a ControlNet"),
        (["--detector", "./nothing"], "is no detector"),
        (["--model", "./nothing"], "there is no file or folder"),
        (["--scorer", "./nothing"], "is no scorer"),
        (["--category", "ride_unicorn"], "--category 'ride_unicorn' is not"),
        (["--count", 10_000], "raise --max-per-source"),
        (["--workers", 2], "add --ray"),
        (["--ray", "--device", "cuda:1"], "leave --device out"),
    ],
)
def test_bad_input_is_one_line_before_anything_loads_or_is_written(
    scenes, out, monkeypatch, arguments, words
):
    monkeypatch.setattr("hoifast.synthesis.worker.Worker.load", pytest.fail)
    (line,) = hoifast(scenes, "-o", out, *arguments, code=2).stderr.splitlines()
    assert words in line
    assert not out.exists()
