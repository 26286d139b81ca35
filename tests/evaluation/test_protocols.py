"""The two papers' protocols, from the command that samples to the figures beside the published ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hoifast import InputError, Pipeline, Request, read_settings
from hoifast.data.hico import read_hico
from hoifast.evaluation.interactions import HICO, IN_SPLIT, choose
from hoifast.evaluation.page import page
from hoifast.evaluation.sampling import read_seeds, sample
from hoifast.evaluation.scoring import evaluate
from hoifast.presets import PRESETS
from tests.evaluation.helpers import hoifast, mini, refusal
from tests.support.checkpoints import SHARED, needs_shared
from tests.support.compare import pixel_gap
from tools.mini.render.datasets import write_dataset
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render

MINI = "--model", "mini", "--device", "cpu", "--engine", "torch"


@pytest.fixture(scope="module")
def mini_pipe():
    with Pipeline.load("mini", device="cpu", engine="torch") as pipe:
        yield pipe


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Three of kicking a ball, and one of holding an umbrella."""
    folder = tmp_path_factory.mktemp("test-set")
    write_dataset(folder, [render(seed, INTERACTIONS[k]) for seed, k in enumerate([2, 2, 2, 4])])
    return folder


@needs_shared
def test_the_authors_seed_lists_cover_their_splits():
    for name, split, count in (
        ("animal", "animal", 3328),
        ("connect", "object", 2300),
        ("human", "human", 500),
    ):
        seeds = read_seeds([SHARED / f"sa-hoi-seeds/{name}_seeds.json"])
        assert list(seeds) == IN_SPLIT[f"human-{split}"] and sum(map(len, seeds.values())) == count


@pytest.mark.parametrize(
    ("content", "cause"),
    [([1], "top level"), ({"140": [-1]}, r"140\.0"), ({"0": [1]}, "1 to 600"), ({"140": []}, "no seeds")],
)
def test_a_bad_seed_list_is_refused(content, cause):
    Path("seeds.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        read_seeds(["seeds.json"])


def test_the_benchmark_preset_differs_from_the_authors_demo_in_its_scales_alone():
    changed = set(PRESETS["benchmark"]) - set(PRESETS["released"])
    assert changed == {("pose_scale", 2), ("interaction_scale", 0.5)}


def test_listed_seeds_go_through_ada_cms_layout_to_figures_beside_the_authors(mini_pipe):
    Path("seeds.json").write_text(json.dumps({str(k): [str(k + 1000), "7"] for k in range(161, 171)}))
    command = "sample", *MINI, "--steps", 1, "--preset", "benchmark", "--method", "plain", "-o", "run"
    assert "sampled 10." in hoifast(*command, "--seeds", "seeds.json", "-n", 1).stderr
    draft = mini_pipe.generate("a photo of a person hugging a person", seed=1164, steps=1, rounds=0)
    assert pixel_gap(Image.open("run/plain/hug_person/1164.png"), draft.image) <= 1
    assert "seeds was 'listed'" in refusal(*command, "--split", "human-human")
    assert "no list for ride_horse" in refusal(*command, "--seeds", "seeds.json", "--category", "ride_horse")

    # What the authors' script does: it lists SPLIT/METHOD/ID, and writes hoid.json there.
    for number in range(161, 171):
        (picture,) = (home := Path(f"run/ada-cm/human/plain/{number}")).iterdir()
        own = {"verb": HICO[number - 1].verb, "object_name": "person", "human_box": [0, 0, 9, 9], "human": 0}
        scores = {161: [0.05], 162: []}.get(number, [0.5, 0.25])
        found = [*(own | {"score": each} for each in scores), own | {"object_name": "tie", "score": 0.9}]
        (home / "hoid.json").write_text(json.dumps({f"/elsewhere/{number}/{picture.name}": found}))
    theirs = shutil.copytree("run/ada-cm/human/plain", "human/sd")
    for folder, name in ("run", "plain"), (theirs, "sd"):
        found = evaluate([folder], models=mini(detector="none"))
        scores = found.groups[0].scores[name]
        assert scores["hoif"].value == pytest.approx((0.05 + 8 * 0.5) / 10)
        assert scores["hoif_script"].value == pytest.approx(0.75)
        assert "75.00<small>published 58.32" in page(found)
        assert ("these images are by mini" in page(found)) == (name == "plain")


def test_best_of_three_and_resampling_are_what_the_pipeline_gives(mini_pipe):
    (horse,), request = (
        choose(names=["ride_horse"]),
        Request("", steps=4, candidates=1, resample_steps=1, rounds=1),
    )
    options = {"request": request, "model": "mini", "device": "cpu", "engine": "torch"}
    sample("run", [horse], ["plain", "best-of-3", "resample"], range(2), **options)
    winners = []
    for name in "0000.png", "0001.png":
        own = read_settings(f"run/plain/ride_horse/{name}").request.replace(method="resample", rounds=1)
        assert pixel_gap(Image.open(f"run/resample/ride_horse/{name}"), mini_pipe.generate(own).image) <= 1
        drafts = [mini_pipe.generate(own, seed=own.seed + k * 2**20, rounds=0).image for k in range(3)]
        winners.append(np.argmax([mini_pipe.analyze(draft, own).score for draft in drafts]))
        assert pixel_gap(Image.open(f"run/best-of-3/ride_horse/{name}"), drafts[winners[-1]]) <= 1
    assert any(winners) and sample("run", [horse], ["best-of-3"], range(2), **options).made == 0


def test_gechos_protocol_inpaints_each_pair_and_evaluate_masks_it_alike(scenes, mini_pipe, tiny_clip):
    files = "--annotations", scenes / "trainval_hico.json", "--images", scenes / "images"
    command = "sample", "--protocol", "gecho", *MINI, "--steps", 2, *files, "-o", "run"
    assert "sampled 6." in hoifast(*command, "-n", 1).stderr
    assert "sampled 14." in hoifast(*command, "--method", "all").stderr
    assert "protocol was 'gecho'" in refusal("sample", *MINI, "--steps", 2, "-o", "run")
    assert "needs a ControlNet" in refusal(*command, "--adapter", "none")

    (pair,), name = read_hico(files[1])[3].pairs, "hold_umbrella/mini_00000004-0.png"
    photo, seed = scenes / "images/mini_00000004.png", read_settings(f"run/sd-inpaint/{name}").request.seed
    common = {
        "prompt": "a photo of a person holding an umbrella",
        "seed": seed,
        "steps": 2,
        "boxes": [pair.object],
    }
    for method, options in {
        "gecho-fixed": {"object_box": pair.object},
        "gecho-token": {"placement": "token"},
        "gecho-prompt": {"placement": "prompt"},
        "gecho-pair": {"boxes": [pair.person, pair.object]},
    }.items():
        expected = mini_pipe.inpaint(photo, object="umbrella", **common | options).image
        assert pixel_gap(Image.open(f"run/{method}/{name}"), expected) <= 1
    with Pipeline.load("mini", task="inpaint", adapter="none", device="cpu", engine="torch") as bare:
        assert pixel_gap(Image.open(f"run/sd-inpaint/{name}"), bare.inpaint(photo, **common).image) <= 1

    Path("own/hold_umbrella").mkdir(parents=True)
    shutil.copy(f"run/gecho-fixed/{name}", f"own/{name}")
    (mask := Image.new("L", (128, 128))).paste(255, tuple(map(int, pair.object)))
    mask.save("own/mask.png")
    Path("own/metadata.csv").write_text(f"file_name,mask\n{name},mask.png")
    models = mini(detector="none", clip=tiny_clip)
    found, own = evaluate(["run"], models=models), evaluate(["own"], models=models)
    umbrella, balls = (part.values["clip_distance"] for part in found.groups[0].by_image["gecho-fixed"])
    assert umbrella[0] == pytest.approx(own.groups[0].scores["own"]["clip_distance"].value, abs=1e-6)
    mean = found.groups[0].scores["gecho-fixed"]["clip_distance"]
    assert mean.value == pytest.approx(np.mean([*umbrella, *balls])) and mean.low < mean.high
    assert "published 35.50" in page(found)
    assert set(found.groups[0].differences) == {"gecho-fixed", "gecho-token", "gecho-prompt"}  # of one mask


def test_a_synthetic_set_is_audited_as_it_is(scenes):
    files = "--annotations", scenes / "trainval_hico.json", "--images", scenes / "images"
    hoifast("synthesize", *MINI, "--steps", 8, *files, "--count", 3, "-o", "set")
    labelled = read_hico("set/annotations/trainval_hico.json")
    found = evaluate(["set"], models=mini())
    assert {(Path(entry.name).name, entry.category.verb) for entry in found.sets[0].entries} == {
        (each.name, each.pairs[0].category.verb) for each in labelled
    }
    scores = found.groups[0].scores["set"]
    assert len(labelled) == 3 and scores["object_found"].value == 1 and scores["hoif_builtin"].value > 0.2


def test_the_real_images_of_every_folder_are_used_once(scenes):
    for folder, names in ("a", ["kick_sports_ball"]), ("b", ["kick_sports_ball", "hold_umbrella"]):
        files = "--annotations", scenes / "trainval_hico.json", "--images", scenes / "images"
        chosen = [f"--category={name}" for name in names]
        hoifast("sample", *MINI, "--steps", 1, "-n", 1, "--method", "plain", *chosen, *files, "-o", folder)
    found = evaluate(["a", "b"], models=mini())
    assert len(found.real.entries) == 4 and "(real)" in found.groups[0].by_category["hold umbrella"]
