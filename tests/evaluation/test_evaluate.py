import csv
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hoifast import HoifastError
from hoifast.evaluation import cache, export, extractors, models
from hoifast.evaluation.methods import METHODS
from hoifast.evaluation.metrics import METRICS
from hoifast.evaluation.models import Models
from hoifast.evaluation.scoring import evaluate
from hoifast.loading.source import MINI
from tests.evaluation.conftest import BALLS
from tests.evaluation.helpers import (
    broken_limbs,
    displaced_object,
    hoifast,
    refusal,
    write_clip,
    write_scenes,
)
from tests.perception.toys import Brightest
from tests.perception.toys import export as export_onnx
from tools.mini.render.interactions import INTERACTIONS


def mini(**options):
    return Models(mini=True, device="cpu", **options)


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def compared(sound, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    real = write_scenes(folder / "real", BALLS, range(100, 124))
    broken = write_scenes(folder / "broken", BALLS, range(12), broken_limbs)
    displaced = write_scenes(folder / "displaced", BALLS, range(12), displaced_object)
    return evaluate([sound, broken, displaced, real], real, models=mini())


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """The size of every batch that reaches the pose models or CLIP, from an empty cache."""
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "cache"))
    batches = []
    for kind in extractors.Poses, extractors.Clip:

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
    for metric, remedy in {"pcs_hand": "--hand-model", "fid": "--inception", "hoif": "--detections"}.items():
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


def test_differences_pair_images_by_name(sound, tmp_path):
    fewer = shutil.copytree(sound, tmp_path / "fewer")
    (fewer / "kick_sports_ball/0.png").unlink()
    Image.open(fewer / "kick_sports_ball/1.png").save(fewer / "kick_sports_ball/1.bmp")
    Image.new("RGB", (128, 128)).save(fewer / "kick_sports_ball/new.png")
    (fewer / "kick_sports_ball/1.png").unlink()
    (group,) = evaluate([sound, fewer], sound, models=mini()).groups
    assert group.pairs["fewer"] == 23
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
            Image.new("RGB", (8, 8)).save(f"{name}/ride_horse/{k}.png")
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

    assert batches() == [("Clip", 4), ("Clip", 8), ("Poses", 4), ("Poses", 8)]
    (folder / "0.png").rename(folder / "renamed.png")
    assert batches() == []
    status = (folder / "1.png").stat()
    shutil.copy(sound / "hold_sports_ball/1.png", folder)
    os.utime(folder / "1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert batches() == [("Clip", 1), ("Poses", 1)]
    (folder / "metadata.csv").write_text("file_name,verb,object\n2.png,ride,horse\n")
    assert batches() == [("Poses", 1)]
    write_clip(clip, seed=1)
    assert batches() == [("Clip", 4), ("Clip", 8)]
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


def test_the_report_in_a_browser(compared, page, tmp_path):
    export.write(compared, tmp_path)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [page.url]
    assert page.get_by_text("A method that selects by PCS is favoured by PCS").is_visible()
    cell = page.locator("tr", has_text="PCS body").first.locator("td").nth(1)
    value, low, high = (f"{100 * end:.2f}" for end in compared.groups[0].scores["broken"]["pcs_body"])
    assert cell.inner_text().split() == ["▼", value, f"{low}–{high}"]
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) > 8 and set(widths) == {128}
    assert page.locator(".chart", has_text="kick sports ball").first.locator("i").count() == 2 * 4
    assert str(tmp_path.parent) not in page.content()
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_every_method_has_its_own_colour(sound, page, tmp_path):
    folders = [shutil.copytree(sound, tmp_path / method) for method in METHODS]
    export.write(evaluate(folders, models=mini()), tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    read = "names => names.map(name => getComputedStyle(name, '::before').backgroundColor)"
    assert len(set(page.eval_on_selector_all(".legend span", read))) == len(METHODS)


def test_text_stays_text(sound, page, tmp_path):
    markup, formula = "<img src=x onerror=alert(1)>", "=1+1"
    folder = shutil.copytree(sound / "kick_sports_ball", tmp_path / f"@[red]{markup}")
    (folder / "0.png").rename(folder / "+0.png")
    lines = f"file_name,verb,object,prompt\n+0.png,-kick,{markup},{formula}\n"
    (folder / "metadata.csv").write_text(lines)
    assert folder.name in hoifast("evaluate", folder, "--model", "mini", "-o", "out").stdout
    cells = {
        cell for name in ("metrics", "images") for row in table(f"out/{name}.csv") for cell in row.values()
    }
    assert {f"'{formula}", "'+0.png", f"'{folder.name}"} <= cells
    assert not any(cell.startswith(("=", "+", "@", "-k")) for cell in cells)
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.locator(".label", has_text=markup).count() == 1 and page.locator("[onerror]").count() == 0
