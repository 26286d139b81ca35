import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from hoifast import Pipeline, Request, read_settings
from hoifast.data.categories import find
from hoifast.data.hico import Labelled, Pair, to_fredzzhang, to_ppdm
from hoifast.evaluation.folders import open_sets
from hoifast.evaluation.interactions import choose
from hoifast.evaluation.manifest import Manifest
from hoifast.evaluation.methods import METHODS, requests_for
from hoifast.evaluation.sampling import sample
from hoifast.loading.bundle import MINI
from hoifast.run_folder import LOCK
from hoifast.sampling.state import SamplingState
from tests.evaluation.helpers import hoifast, refusal
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap
from tests.support.scenes import FixedDetector

FROZEN = Path(__file__).parents[1] / "formats" / "samples-1"
QUICK = "--model", "mini", "--device", "cpu", "--steps", 2, "--category", "ride_horse"
HORSE = choose(names=["ride_horse"])


def pictures(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*.png"))}


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(Pipeline, "from_spec", lambda *_, **__: pytest.fail("a model was loaded"))


def test_each_method_is_the_pipelines_image_and_no_pass_runs_twice(tiny_folder, pipe, monkeypatch):
    passes, start = Counter(), SamplingState.__init__

    def counted(self, *arguments, **options):
        start(self, *arguments, **options)
        passes[self.label] += 1

    request = Request("", steps=3, rounds=2, min_gain=-1)
    with monkeypatch.context() as patch:
        patch.setattr(SamplingState, "__init__", counted)
        sample(
            "run",
            HORSE,
            METHODS.keys() - {"resample"},
            [7],
            request=request,
            model=tiny_folder,
            detector=FixedDetector(),
        )
    assert passes == {"draft": 4, "round 1": 4, "round 2": 3}  # SAG has its own draft, and best-of-3 two

    def stored(method):
        return Image.open(f"run/{method}/ride_horse/0007.png")

    request = request.replace(
        prompt=HORSE[0].prompt, seed=read_settings(stored("plain").filename).request.seed
    )
    assert pixel_gap(stored("sag"), pipe.generate(request, method="sag", rounds=0).image) <= 1
    for method in "blur", "pose", "boundary", "pibg":
        result = pipe.generate(request, method=method)
        assert result.best_round == 0  # the fixed scene never gains, and still a single pass keeps its image
        assert (
            pixel_gap(stored(method), result.rounds[1].image) <= 1 < pixel_gap(stored(method), result.image)
        )
    for method in "plain", "pibg-iir":
        assert pixel_gap(stored(method), result.image) <= 1


def test_a_single_pass_never_follows_an_inversion():
    requests = requests_for(
        [METHODS["pibg"], METHODS["pibg-iir"]], Request("", inversion="null-text").resolved()
    )
    assert [(each.inversion, each.rounds) for (each,) in requests.values()] == [
        ("replay", 1),
        ("null-text", 3),
    ]


def test_a_killed_run_goes_on_to_the_same_images():
    command = "sample", *QUICK, "--method", "plain,pibg-iir", "-n", 8, "--batch-size", 1
    arguments = [sys.executable, "-m", "hoifast", *map(str, command), "-o", "killed"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("sampling:") for line in process.stderr)
        process.kill()
    kept = {name: path.stat().st_ino for name, path in pictures("killed").items()}
    assert 0 < len(kept) < 16
    Path("killed/plain/ride_horse/.00000000000000000000000000000000.part").touch()

    assert f"sampled {16 - len(kept)}." in hoifast(*command, "-o", "killed").stderr
    hoifast(*command, "-o", "whole")
    resumed, whole = pictures("killed"), pictures("whole")
    assert list(resumed) == list(whole) and not list(Path("killed").rglob("*.part"))
    assert all(resumed[name].stat().st_ino == inode for name, inode in kept.items())
    assert all(pixel_gap(Image.open(resumed[name]), Image.open(whole[name])) <= 1 for name in whole)


def test_a_folder_grows_but_never_mixes_settings(request, tiny_folder):
    hoifast("sample", *QUICK, "--method", "plain", "-n", 1, "-o", "run")
    again = "sample", *QUICK, "--category", "../../lift:<b>/x", "--method", "plain,sag", "-n", 2, "-o", "run"
    assert "sampled 7." in hoifast(*again).stderr
    assert len(pictures("run")) == len(pictures(".")) == 8
    assert len({read_settings(path).request.seed for path in pictures("run").values()}) == 4

    request.getfixturevalue("no_model")
    assert "sampled 0." in hoifast(*again).stderr
    Path("own.csv").write_text("verb,object,prompt\nride,horse,a jockey\n")
    for change, cause in (
        (["--steps", 3], "steps was 2, and is now 3"),
        (["--set", "pose_scale=2"], "pose-scale was 1.0"),
        (["--preset", "released"], "preset was 'standard'"),
        (["--model", tiny_folder], "model was"),
        (["--pose-model", "own.csv"], "pose-model was"),
        (["--no-safety-checker"], "safety-checker was"),
    ):
        assert cause in refusal(*again, *change)
    assert "two prompts" in refusal("sample", *QUICK[:-2], "--categories", "own.csv", "-o", "run")
    with FileLock(f"run/{LOCK}"):
        assert "another run is writing" in refusal(*again)


def test_a_run_that_made_nothing_binds_nothing():
    assert "Next:" not in hoifast("sample", *QUICK, "--steps", 9, "-n", 0, "-o", "run").stderr
    assert "sampled 1." in hoifast("sample", *QUICK, "--method", "plain", "-n", 1, "-o", "run").stderr


@pytest.mark.usefixtures("no_model")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--method", "best"], "no method 'best'"),
        (["--category", "ride_hrose"], "none of HICO-DET's"),
        (["--rounds", 0], "--method plain"),
        (["--annotations", "a.json"], "--images"),
        (["--detector", "missing.onnx"], "correct --detector"),
        (["-o", "."], "did not make"),
        (["-n", 10_000, "--split", "human-human"], "the limit for one run is 200,000"),
        (["--adapter", "none"], "--adapter goes with --protocol gecho"),
        (["--protocol", "gecho", "--rounds", 1], "--rounds goes with --protocol sa-hoi"),
        (["--protocol", "gecho"], "give --annotations"),
        (["--workers", 2], "add --ray"),
        (["--ray", "--device", "cuda:1"], "leave --device out"),
    ],
)
def test_refusals_come_before_any_model_or_file(arguments, cause):
    Path("samples.json").write_text("{}")  # another program's
    assert cause in refusal("sample", *QUICK, "-o", "run", *arguments)
    assert not Path("run").exists()


def test_flagged_images_are_counted_and_not_written_or_tried_again(tmp_path):
    random_pipeline(safety="flags").save_pretrained("strict")
    options = {"request": Request("", steps=1), "model": tmp_path / "strict", "detector": FixedDetector()}
    summary = sample("run", HORSE, ["plain", "pibg"], range(2), **options)
    assert (summary.withheld, summary.images, pictures("run")) == ({"plain": 2, "pibg": 2}, {}, {})
    assert sample("run", HORSE, ["plain", "pibg"], range(2), **options).made == 0


@pytest.mark.usefixtures("no_model")
def test_references_are_union_crops_and_alike_from_both_formats():
    photo, ride = Image.effect_noise((60, 40), 80).convert("RGB"), find("ride", "horse")
    pairs = Pair((0, 0, 5, 5), (2, 2, 8, 8), ride), Pair((10, 4, 30, 30), (20, 15, 70, 36), ride)
    labelled = [Labelled(f"{k}.png", pairs, (60, 40)) for k in range(50)]
    Path("images").mkdir()
    for each in labelled:
        photo.save(f"images/{each.name}")
    Path("a.json").write_text(json.dumps(to_fredzzhang(labelled)))
    Path("b.json").write_text(json.dumps([to_ppdm(each) for each in reversed(labelled)]))

    def command(name, limit, output):
        files = "--annotations", name, "--images", "images"
        return "sample", *QUICK, "-n", 0, *files, "--references", limit, "-o", output

    hoifast(*command("a.json", 4, "a"))
    hoifast(*command("b.json", 4, "b"))
    assert len(pictures("a")) == 4 and list(pictures("a")) == list(pictures("b"))
    assert all(
        pixel_gap(Image.open(path), photo.crop((10, 4, 60, 36))) == 0 for path in pictures("a").values()
    )
    assert "references was 4" in refusal(*command("a.json", 5, "a"))

    Path("images/0.png").unlink()
    photo.rotate(90, expand=True).save("images/1.png")
    assert "2 of the 50 chosen references" in hoifast(*command("a.json", 200, "c")).stderr
    assert len(pictures("c")) == 48
    for k in range(2, 9):
        Path(f"images/{k}.png").unlink()
    assert "8 of the 50 chosen pictures" in refusal(*command("a.json", 200, "d"))


@pytest.mark.usefixtures("no_model")
def test_pictures_whose_names_are_alike_give_a_reference_each():
    pair, names = Pair((0, 0, 5, 5), (2, 2, 8, 8), find("ride", "horse")), ["a/1.png", "a_1.png", "a_1.jpg"]
    Path("a").mkdir()
    for shade, name in enumerate(names):
        Image.new("L", (9, 9), 100 * shade).save(name)
    Path("a.json").write_text(json.dumps([to_ppdm(Labelled(name, (pair,))) for name in names]))
    hoifast("sample", *QUICK, "-n", 0, "--annotations", "a.json", "--images", ".", "-o", "run")
    assert sorted(Image.open(path).getpixel((0, 0))[0] for path in pictures("run").values()) == [0, 100, 200]


def test_a_folder_of_version_1_opens_and_a_newer_one_is_refused():
    sets, real = open_sets([shutil.copytree(FROZEN, "run")])
    assert [(each.name, len(each.entries), each.withheld) for each in (*sets, real)] == [
        ("plain", 2, 0),
        ("pibg-iir", 1, 1),
        ("real", 1, 0),
    ]
    assert sets[0].entries[0].caption == "a clown juggling"
    assert "withheld 1 more" in hoifast("evaluate", "run", "--model", "mini").stderr
    assert "would mix the methods" in refusal("evaluate", ".", "--model", "mini")

    manifest = Path("run/samples.json")
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    assert "upgrade hoifast" in refusal("evaluate", "run", "--model", "mini")
    assert "upgrade hoifast" in refusal("sample", *QUICK, "-o", "run")


def test_a_distilled_models_own_settings_are_recorded_and_bind():
    folder = shutil.copytree(MINI / "generate", "distilled")
    config = Path(folder, "scheduler/scheduler_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "LCMScheduler"}))
    command = (
        "sample",
        "--model",
        folder,
        "--engine",
        "torch",
        "--category",
        "ride_horse",
        "--method",
        "plain",
    )
    hoifast(*command, "-n", 1, "-o", "run")
    actual, recorded = (
        read_settings("run/plain/ride_horse/0000.png").request,
        Manifest.read(Path("run")).request,
    )
    assert (recorded.sampler, recorded.steps) == ("lcm", actual.steps) and actual.steps < 50
    assert "sampled 0." in hoifast(*command, "-n", 1, "-o", "run").stderr
    assert f"steps was {actual.steps}" in refusal(*command, "--steps", 50, "-o", "run")


def test_a_folder_never_mixes_two_versions_of_a_method(request):
    (file := Path("mine.py")).write_text(
        "from hoifast import Method\nSCALE = 1\nown = Method('own', round=0)\n"
    )
    command = "sample", *QUICK, "--method", "mine.py", "-n", 1, "-o", "run"
    assert "sampled 1." in hoifast(*command).stderr and "sampled 0." in hoifast(*command).stderr
    assert open_sets(["run"])[0][0].manifest.model == "mini"  # so the report gives its settings
    file.write_text(file.read_text().replace("SCALE = 1", "SCALE = 2"))
    assert "the method own has changed" in refusal(*command)
    Path("run/own").rename("old")
    assert "sampled 1." in hoifast(*command).stderr

    request.getfixturevalue("no_model")
    shutil.copytree("old", "run/resample")  # as release 0.3.0 left it, with no version in the manifest
    assert "the method resample has changed" in refusal(*command, "--method", "resample")
