import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from hoifast import HoifastError, InputError
from hoifast.evaluation import cache, extractors, models, scoring
from hoifast.evaluation.metrics import METRICS
from hoifast.evaluation.models import Models
from hoifast.evaluation.page import page, verdict
from hoifast.evaluation.scoring import evaluate
from hoifast.loading.bundle import MINI
from hoifast.perception.segmenter import Segmenter
from hoifast.perception.verbs import Query, load_scorer
from hoifast.run_folder import LOCK
from tests.evaluation.helpers import (
    hoifast,
    mini,
    refusal,
    table,
    with_seed,
    write_clip,
    write_scenes,
)
from tests.perception.toys import Brightest
from tests.perception.toys import export as export_onnx
from tools.mini.render.interactions import INTERACTIONS


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """The size of every batch that reaches the pose models or CLIP, from an empty cache."""
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "cache"))
    batches = []
    for kind in extractors.Poses, extractors.Embeddings:

        def watched(self, subjects, call=kind.__call__):
            batches.append((type(self).__name__, len(subjects)))
            return call(self, subjects)

        monkeypatch.setattr(kind, "__call__", watched)
    return batches


def test_a_set_against_itself_scores_zero(compared):
    scores = compared.groups[0].scores["real"]
    for metric in "pdd_body_kl", "pdd_body_w", "hodd_body_kl", "hodd_body_w":
        assert scores[metric].value == pytest.approx(0, abs=1e-9)


def test_broken_limbs_lower_pcs_and_raise_pdd(compared):
    broken = compared.groups[0].differences["broken"]
    assert broken["pcs_body"].high < -0.05
    assert broken["pdd_body_kl"].low > 0 and broken["pdd_body_w"].low > 0


def test_displaced_objects_raise_hodd_more_than_they_touch_the_pose(compared):
    displaced, broken = (compared.groups[0].differences[name] for name in ("displaced", "broken"))
    assert displaced["hodd_body_kl"].low > 0 and displaced["hodd_body_w"].low > 0.03
    assert abs(displaced["pcs_body"].value) < abs(broken["pcs_body"].value) / 3


def test_every_metric_has_a_value_or_a_reason(compared):
    assert sorted([*compared.groups[0].scores["sound"], *compared.not_computed]) == sorted(METRICS)
    for metric, remedy in {"pcs_hand": "`hand_model`", "fid": "`inception`", "hoif": "`detections`"}.items():
        assert remedy in compared.not_computed[metric]
    assert compared.not_computed["pdd_animal_kl"] in compared.not_computed["pdd_pair_kl"]


def test_hands_and_animals_are_measured_with_their_models(tmp_path):
    riders = write_scenes(tmp_path / "riders", INTERACTIONS[1:2], range(3))
    hand = export_onnx(Brightest(21), tmp_path / "hand.onnx")
    found = evaluate([riders], riders, models=mini(hand_model=hand, animal_model=MINI / "pose.onnx"))
    scores = found.groups[0].scores["riders"]
    assert scores["pcs_hand"].value > 0
    for metric in "pdd_hand", "pdd_animal", "pdd_pair", "hodd_hand":
        assert scores[f"{metric}_kl"].value == pytest.approx(0, abs=1e-9)


def test_a_model_that_cannot_be_had_costs_only_its_metrics(sound, monkeypatch):
    def unreachable():
        raise HoifastError("Could not download it.")

    monkeypatch.setattr(models, "_DOWNLOADS", dict.fromkeys(models._DOWNLOADS, unreachable))
    files = {"detector": MINI / "segmenter.onnx", "pose_model": MINI / "pose.onnx"}
    found = evaluate([sound], sound, models=Models(device="cpu", clip="nobody/no-clip", **files))  # offline
    assert found.not_computed["fid"] == found.not_computed["pcs_hand"] == "Could not download it."
    assert "nobody/no-clip cannot be downloaded" in found.not_computed["r_top1"]
    assert found.groups[0].scores["sound"]["pcs_body"].value > 0.9


def test_empty_pictures_count_and_broken_files_are_listed(sound, tmp_path):
    folder = shutil.copytree(sound / "kick_sports_ball", tmp_path / "flat")
    before = evaluate([folder], sound, models=mini()).groups[0].scores["flat"]
    for k in range(4):
        Image.new("L", (1500, 20 + k), 220).save(folder / f"empty{k}.jpg")
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:200])
    found = evaluate([folder], sound, models=mini())
    after = found.groups[0].scores["flat"]
    assert after["person_found"].value == 12 / 16
    assert after["pcs_body"].value == pytest.approx(before["pcs_body"].value * 12 / 16)
    assert after["pdd_body_kl"].value > before["pdd_body_kl"].value
    assert found.sets[0].unreadable == ["cut.png"] and any("cut.png" in note for note in found.notes)
    assert "no categories" in found.not_computed["r_top1"]


def test_differences_pair_images_by_name_and_stored_seed(sound, tmp_path):
    fewer = shutil.copytree(sound, tmp_path / "fewer")
    (fewer / "kick_sports_ball/0.png").unlink()
    Image.open(fewer / "kick_sports_ball/1.png").save(fewer / "kick_sports_ball/1.bmp")
    Image.new("RGB", (128, 128)).save(fewer / "kick_sports_ball/new.png")
    (fewer / "kick_sports_ball/1.png").unlink()
    (fewer / "metadata.csv").write_text("file_name,seed\nkick_sports_ball/1.bmp,1\n")
    for name, text in ("2.png", with_seed(1002)), ("3.png", None):
        Image.new("RGB", (128, 128)).save(fewer / "kick_sports_ball" / name, pnginfo=text)
    (group,) = evaluate([sound, fewer], sound, models=mini()).groups
    assert group.pairs["fewer"] == 21
    assert group.scores["fewer"]["pcs_body"].value < group.scores["sound"]["pcs_body"].value - 0.03
    np.testing.assert_allclose(list(group.differences["fewer"].values()), 0, atol=1e-5)


def test_hoif_is_the_best_score_of_the_prompted_category_or_zero(sound, tmp_path):
    (tmp_path / "found.csv").write_text(
        "file_name;verb;object;score\n"
        "kick_sports_ball/0.png;kick;sports_ball;0,6\n"
        "kick_sports_ball/0.png;kick;sports_ball;0.2\n"
        "kick_sports_ball/1.png;hold;sports_ball;0.9\n"
        "hold_sports_ball/1.png;hold;sports ball;0.3\n"
    )
    found = evaluate([sound], models=mini(detector="none"), detections=["found.csv"])
    assert found.groups[0].scores["sound"]["hoif"].value == pytest.approx((0.6 / 12 + 0.3 / 12) / 2)
    assert any("no detection names 21 of the images" in note for note in found.notes)


@pytest.mark.parametrize(("count", "marked"), [(9, False), (10, True)])
def test_a_difference_over_few_pairs_is_not_marked(count, marked):
    for name, score in ("low", 0.2), ("high", 0.7):
        Path(name, "ride_horse").mkdir(parents=True)
        for k in range(count):
            Image.new("RGB", (8, 8)).save(f"{name}/ride_horse/{k}.png", pnginfo=with_seed(k))
        lines = "".join(f"ride_horse/{k}.png,140,{score}\n" for k in range(count))
        Path(name, "detections.csv").write_text(f"file_name,hoi_id,score\n{lines}")
    found = evaluate(["low", "high"], models=mini(detector="none"))
    difference = found.groups[0].differences["high"]["hoif"]
    assert (difference.value, difference.excludes_zero) == (pytest.approx(0.5), marked)
    assert any("fewer than 10 pairs" in note for note in found.notes) != marked


def test_a_note_says_why_intervals_or_pairs_are_missing(sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "other")
    (folder / "metadata.csv").write_text("file_name,verb,object\nkick_sports_ball/0.png,ride,horse\n")
    notes = " ".join(evaluate([sound, folder], models=mini(detector="none")).notes)
    assert "other: a category of one image, such as 'ride_horse'" in notes and "categories differ" in notes


def test_each_image_is_analysed_once_and_the_cache_is_never_stale(sound, tmp_path, seen):
    folder, clip = (
        shutil.copytree(sound / "kick_sports_ball", tmp_path / "kick_sports_ball"),
        write_clip(tmp_path / "c"),
    )
    pose = Path(shutil.copy(MINI / "pose.onnx", tmp_path))

    def batches():
        seen.clear()
        evaluate([folder], folder, models=mini(clip=clip, pose_model=pose), batch_size=8)
        return sorted(seen)

    assert batches() == [("Embeddings", 4), ("Embeddings", 8), ("Poses", 4), ("Poses", 8)]
    (folder / "0.png").rename(folder / "renamed.png")
    assert batches() == []
    status = (folder / "1.png").stat()
    shutil.copy(sound / "hold_sports_ball/1.png", folder)
    os.utime(folder / "1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert batches() == [("Embeddings", 1), ("Poses", 1)]
    (folder / "metadata.csv").write_text("file_name,verb,object\n2.png,ride,horse\n")
    assert batches() == [("Poses", 1)]
    write_clip(clip, seed=1)
    assert batches() == [("Embeddings", 4), ("Embeddings", 8)]
    export_onnx(Brightest(), pose)
    assert batches() == [("Poses", 4), ("Poses", 8)]


def test_the_cache_gives_back_the_space_of_old_results(tmp_path, monkeypatch):
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path))
    start, states = time.time(), []
    with cache.open_cache() as first:
        first.update({"key": np.ones(250_000, "f4")})
    for days in 29, 31, 41:
        monkeypatch.setattr(time, "time", lambda days=days: start + days * cache.DAY)
        with cache.open_cache() as later:
            states.append(("key" in later, Path("evaluation.sqlite").stat().st_size > 10**6))
    assert states == [(True, True), (False, True), (False, False)]


def test_the_command_prints_and_writes_the_same_figures(sound):
    printed = hoifast("evaluate", sound, "--model", "mini").stdout
    record = json.loads(hoifast("evaluate", sound, "--model", "mini", "--json").stdout)
    assert record == json.loads(Path("sound-evaluation/metrics.json").read_text())
    assert Path("sound-evaluation-2/report.html").is_file()
    pcs = record["splits"]["all"]["scores"]["sound"]["pcs_body"]
    assert f"{100 * pcs['value']:.2f}" in printed
    row = next(row for row in table("sound-evaluation/metrics.csv") if row["metric"] == "pcs_body")
    assert {name: float(row[name]) for name in pcs} == pytest.approx(pcs)
    images = [float(row["pcs_body"]) for row in table("sound-evaluation/images.csv")]
    assert len(images) == 24 and np.mean(images) == pytest.approx(pcs["value"])


def test_refusals_are_one_line(sound):
    Path("empty").mkdir()
    for arguments, cause in (
        (["missing"], "no folder missing"),
        (["empty"], "no pictures"),
        ([sound, sound], "given twice"),
        ([sound, "--baseline", "other"], "choose among sound"),
        ([sound, "--inception", "missing.pth"], "correct --inception"),
        ([sound, "--detector", "empty"], "no file empty"),
        ([sound, "--real", sound / "kick_sports_ball"], "holds the real images too"),
        ([sound, "--clip", "empty"], "config.json"),
        ([sound, "-o", sound / "kick_sports_ball/0.png"], "cannot write"),
    ):
        assert cause in refusal("evaluate", *arguments, "--model", "mini")
    assert [path.name for path in Path().iterdir()] == ["empty"]


def test_the_built_in_hoif_tells_the_right_verb_from_the_wrong_one(compared, sound, tmp_path):
    scores = compared.groups[0].scores
    assert scores["sound"]["hoif_builtin"].value > 0.95 > 0.3 > scores["displaced"]["hoif_builtin"].value
    shutil.copytree(sound / "kick_sports_ball", tmp_path / "wrong/hold_sports_ball")
    Image.new("RGB", (128, 128), "white").save("wrong/hold_sports_ball/empty.png")
    (part,) = evaluate(["wrong"], models=mini()).groups[0].by_image["wrong"]
    assert part.values["hoif_builtin"].max() < 0.1 and part.values["hoif_builtin"][-1] == 0


def test_by_default_the_built_in_hoif_is_clips_score_for_the_detected_pair(sound, tiny_clip):
    files = {"detector": MINI / "segmenter.onnx", "pose_model": MINI / "pose.onnx", "hand_model": "none"}
    found = evaluate([sound], models=Models(device="cpu", clip=tiny_clip, **files))
    entries, values = found.groups[0].by_image["sound"][0]
    image = Image.open(sound / entries[0].name)
    (instances,) = Segmenter(files["detector"])(pil_to_tensor(image)[None])
    boxes = {each.label: each.box for each in instances}
    (scores,) = load_scorer(tiny_clip)([Query(image, boxes["person"], boxes["sports ball"], "sports ball")])
    assert values["hoif_builtin"][0] == pytest.approx(scores["hold"], abs=1e-4)
    named = evaluate([sound], models=mini(scorer=tiny_clip)).groups[0].by_image["sound"][0].values
    np.testing.assert_allclose(named["hoif_builtin"], values["hoif_builtin"], atol=1e-4)


def test_columns_cover_the_same_categories(sound, tmp_path):
    kicks = shutil.copytree(sound / "kick_sports_ball", tmp_path / "kicks/kick_sports_ball").parent
    found = evaluate([sound, kicks], models=mini())
    (group,) = found.groups
    assert group.scores["sound"] == group.scores["kicks"] and group.counts["sound"] == 12
    assert "sound" in group.by_category["hold sports ball"]
    assert any("some set lacks: hold sports ball" in note for note in found.notes)
    with pytest.raises(InputError, match="no category in common"):
        evaluate([kicks, sound / "hold_sports_ball"], models=mini())


def test_a_column_that_reads_lower_is_never_marked_higher():
    for name, scores in ("a", [0.2] * 10 + [1.0] * 5), ("b", [0.3] * 10):
        Path(name, "ride_horse").mkdir(parents=True)
        lines = [f"ride_horse/{k}.png,140,{score}" for k, score in enumerate(scores)]
        for line in lines:
            Image.new("RGB", (8, 8)).save(Path(name, line.split(",")[0]), pnginfo=with_seed(0))
        Path(name, "detections.csv").write_text("\n".join(["file_name,hoi_id,score", *lines]))
    (group,) = evaluate(["a", "b"], models=mini(detector="none")).groups
    assert group.differences["b"]["hoif"].low > 0 and verdict(group, "b", "hoif", "a") == ""


def test_a_metric_says_how_few_categories_it_covers(sound, tmp_path):
    mixed = shutil.copytree(sound, tmp_path / "mixed")
    shutil.copytree(mixed / "kick_sports_ball", mixed / "inspect_sports_ball")  # a verb that mini lacks
    table = hoifast("evaluate", mixed, "--model", "mini", "-o", "out").stdout
    (line,) = (line for line in table.splitlines() if "categories" in line)
    assert "HOIF, built in" in line and "on 2 of 3 categories" in line
    assert "<small>2 of 3 categories</small>" in Path("out/report.html").read_text()


def test_a_folder_added_to_a_run_of_samples_is_scored(sound):
    run = shutil.copytree(Path(__file__).parents[1] / "formats/samples-1", "run")
    shutil.copytree(sound / "kick_sports_ball", Path(run, "mine/ride_horse"))
    Path(run, "notes").mkdir()
    assert [each.name for each in evaluate([run], models=mini()).sets] == ["plain", "pibg-iir", "mine"]


@pytest.mark.parametrize(("low", "shown"), [(-2e-5, "−0.002"), (3e-5, "+0.003"), (0, "0"), (-1e-3, "−0.10")])
def test_an_interval_shows_whether_it_excludes_zero(low, shown):
    assert METRICS["pcs_body"].interval((0.003, low, 0.0058), "+") == f"{shown} to +0.58"


def test_the_gallery_pairs_no_images_of_different_categories(sound, tmp_path):
    for name, verbs in ("a", ("kick", "hold")), ("b", ("kick", "kick")):
        Path(name).mkdir()
        for k in range(2):
            shutil.copy(sound / f"kick_sports_ball/{k}.png", name)
        lines = [f"{k}.png,{verb},sports ball" for k, verb in enumerate(verbs)]
        Path(name, "metadata.csv").write_text("\n".join(["file_name,verb,object", *lines]))
    rows = page(evaluate(["a", "b"], models=mini())).split('class="sheet pictures"')[1:]
    assert {row.count("<img") for row in rows if "<p>1</p>" in row} == {1}


def test_the_gallery_shows_gains_only_between_images_of_one_stored_seed(sound):
    for name, seeds in ("a", (0, 1)), ("b", (1, 0)):
        Path(name).mkdir()
        for k, seed in enumerate(seeds):  # saving drops the stored seed
            Image.open(sound / f"kick_sports_ball/{seed}.png").save(f"{name}/{k}.png")
    assert "Where b" not in page(evaluate(["a", "b"], models=mini()))
    for name in "ab":
        Path(name, "metadata.csv").write_text("file_name,seed\n0.png,7\n1.png,8\n")
    assert "Where b" in page(evaluate(["a", "b"], models=mini()))


def test_a_report_replaces_only_an_earlier_report(sound):
    command = "evaluate", sound, "--model", "mini", "--detector", "none", "-o", "out"
    Path("out").mkdir()
    Path("out/metrics.json").write_text('{"accuracy": 0.9}')
    assert "did not make" in refusal(*command)
    assert Path("out/metrics.json").read_text() == '{"accuracy": 0.9}'
    Path("out/metrics.json").rename("out/mine.json")
    hoifast(*command)
    assert "--detector is none" in hoifast(*command).stderr
    with FileLock(f"out/{LOCK}"):
        assert "another run is writing" in refusal(*command)


def test_a_default_name_is_taken_before_the_work_starts(sound, monkeypatch):
    def while_another_runs(*arguments, **options):
        monkeypatch.setattr(scoring, "evaluate", evaluate)
        hoifast("evaluate", sound, "--model", "mini", "--detector", "none")
        return evaluate(*arguments, **options)

    monkeypatch.setattr(scoring, "evaluate", while_another_runs)
    hoifast("evaluate", sound, "--model", "mini", "--detector", "none")
    assert len(list(Path().glob("sound-evaluation*/report.html"))) == 2
