"""The order of commits, stops and resumption, with a painter that stands in for the model."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from hoifast import HoifastError, InputError
from hoifast.data.hico import read_hico, to_fredzzhang
from hoifast.loading.adapter import LORA
from tests.synthesis.stand_ins import Painter, content, ledger, prepare, run, write_source

FROZEN = Path(__file__).parents[1] / "formats/synthesis-1"


def one_at_a_time(synthesis, count, give_up, unusable, limit):
    """The records as the manual defines them, from the painter's rule, with no work ahead."""
    records, failures, skipped, made = [], Counter(), set(), Counter()
    for draw in synthesis.order.draws():
        category, name = draw.category, draw.image.name
        if failures[category] == give_up or name in skipped or made[name] == limit:
            continue
        accepted = name not in unusable and draw.seed % 10 > 3 and category.object != "umbrella"
        if name in unusable:
            skipped.add(name)
        else:
            failures[category] = 0 if accepted else failures[category] + 1
        made[name] += accepted
        records.append((name, draw.seed, accepted))
        if sum(record[2] for record in records) == count:
            return records
    return None


@pytest.mark.parametrize("seed", range(3))
def test_the_data_set_does_not_depend_on_how_far_ahead_the_work_runs(source, tmp_path, seed):
    (source / "images/horse-1.png").unlink()
    for size in 1, 3, 16:
        tally = run(source, tmp_path / str(size), 25, batch_size=size, seed=seed, give_up=4, max_per_source=5)
    assert "umbrella" in {category.object for category in tally.given_up}
    assert content(tmp_path / "1") == content(tmp_path / "3") == content(tmp_path / "16")
    records = [(each["source"], each["seed"], "file_name" in each) for each in ledger(tmp_path / "16")]
    assert records == one_at_a_time(prepare(source, seed=seed), 25, 4, {"horse-1.png"}, 5)
    assert max(tally.images_of.values()) == 5


def test_only_what_passed_every_check_is_written(source, out):
    tally = run(source, out, 30)
    fates = {0: "flagged by the safety checker", 1: "not finite", 2: "no person", 3: "no object"}
    for record in ledger(out):
        usual = "no object" if "umbrella" in record["prompt"] else "accepted"
        assert record["verdict"] == fates.get(record["seed"] % 10, usual)
    assert {record["verdict"] for record in ledger(out)} == {"accepted", *fates.values()}
    names = [record["file_name"] for record in ledger(out) if record["verdict"] == "accepted"]
    assert names == sorted(path.name for path in (out / "images/train2015").iterdir())
    assert tally.accepted == len(names) == 30


def test_a_run_stopped_after_any_record_and_resumed_equals_an_unbroken_one(source, tmp_path, out):
    (source / "images/sports_ball-0.png").unlink()
    run(source, tmp_path / "whole", 12, give_up=4)

    def interrupt(outcome, tally):
        raise KeyboardInterrupt

    for done in range(1, len(ledger(tmp_path / "whole")) + 1):
        with pytest.raises(KeyboardInterrupt):
            run(source, out, 12, batch_size=1 + done % 5, give_up=4, progress=interrupt)
        accepted = sum("file_name" in record for record in ledger(out))
        assert (len(ledger(out)), len(read_hico(out / "annotations/trainval_hico.json"))) == (done, accepted)
    assert content(out) == content(tmp_path / "whole")


KILLED = """
import os, signal, sys
from pathlib import Path
from tests.synthesis.stand_ins import run
calls, sync = [], os.fsync
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 20 else calls.append(sync(file))
run(Path(sys.argv[1]), Path(sys.argv[2]), 12)
"""


def test_a_killed_process_leaves_nothing_lost_doubled_or_locked(source, tmp_path, out):
    killed = subprocess.run([sys.executable, "-c", KILLED, source, out], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    before = sum("file_name" in record for record in ledger(out))
    assert 0 < before < 12
    # What a kill at another moment leaves: half a line, an image with no line, and half an image.
    with (out / "candidates.jsonl").open("a") as file:
        file.write('{"category_id":19,"att')
    for name in f"synth_0_{before + 1:08d}.png", f".{'a' * 32}.part":
        (out / "images/train2015" / name).write_text("stale")
    run(source, out, before)
    assert len(list((out / "images/train2015").iterdir())) == before
    run(source, out, 12)
    run(source, tmp_path / "whole", 12)
    assert content(out) == content(tmp_path / "whole")


def test_a_higher_count_continues_and_a_lower_one_removes_nothing(source, tmp_path, out):
    run(source, tmp_path / "whole", 9)
    for count in 4, 9:
        run(source, out, count)
    assert run(source, out, 2, loaded=pytest.fail).accepted == 9
    assert content(out) == content(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"give_up": 5}, "give-up was 30, and is now 5"),
        ({"inpainting": {"steps": 3}}, "steps was 45, and is now 3"),
        (
            {"models": {"detector": "facebook/detr-resnet-50"}},
            "detector was 'IDEA-Research/grounding-dino-base'",
        ),
        ({"models": {"safety_checker": False}}, "safety-checker was True"),
        ({"models": {"scorer": "none"}}, "scorer was"),
        ({"image_format": "jpeg"}, "image-format was"),
    ],
)
def test_other_settings_cannot_continue_a_data_set(source, out, change, words):
    run(source, out, 2)
    before = content(out)
    with pytest.raises(InputError, match=words):
        run(source, out, 4, **change)
    assert content(out) == before


def test_annotations_and_weights_are_known_by_their_content(source, tmp_path, out):
    detector = tmp_path / "own.onnx"
    detector.write_text("weights")
    run(source, out, 2, models={"detector": detector})
    images = read_hico(source / "pairs.json")
    (source / "pairs.json").write_text(json.dumps(to_fredzzhang(images), indent=1), "utf-16")
    assert run(source, out, 3, models={"detector": detector, "engine": "onnx"}).accepted == 3
    detector.write_text("retrained")
    with pytest.raises(InputError, match="detector was"):
        run(source, out, 4, models={"detector": detector})
    detector.write_text("weights")
    (source / "pairs.json").write_text(json.dumps(to_fredzzhang(images[1:])))
    with pytest.raises(InputError, match="annotations was"):
        run(source, out, 4, models={"detector": detector})


def test_weights_that_were_only_renamed_continue_a_data_set(source, tmp_path, out):
    def copies(name, scale=1):
        model = shutil.copytree(FROZEN.with_name("training-1") / "base", tmp_path / f"{name}-model")
        adapter = shutil.copytree(FROZEN.with_name("adapter-1"), tmp_path / f"{name}-adapter")
        lora = shutil.copy(adapter / LORA, tmp_path / f"{name}.safetensors")
        (detector := tmp_path / f"{name}.onnx").write_text("weights")
        return {"model": model, "adapter": adapter, "loras": [f"{lora}:{scale}"], "detector": detector}

    run(source, out, 2, models=copies("first"))
    assert run(source, out, 3, models=copies("me@home")).accepted == 3
    with pytest.raises(InputError, match="loras was"):
        run(source, out, 4, models=copies("weaker", 0.5))


def test_a_failure_that_is_not_the_candidates_own_stops_the_run_and_binds_nothing(source, out, monkeypatch):
    def out_of_memory(*_):
        raise HoifastError("out of memory")

    with monkeypatch.context() as patch, pytest.raises(HoifastError, match="out of memory"):
        patch.setattr(Painter, "submit_inpaint", out_of_memory)
        run(source, out, 2)
    assert ledger(out) == []
    assert run(source, out, 2, seed=1).accepted == 2


def test_a_second_run_into_the_folder_is_refused(source, out):
    def intrude(outcome, tally):
        with pytest.raises(InputError, match="another run is writing"):
            run(source, out, 5)

    assert run(source, out, 2, progress=intrude).accepted == 2


def test_a_folder_of_other_files_is_left_alone(source):
    before = content(source)
    for output in source, source / "pairs.json":
        with pytest.raises(InputError, match=r"did not make|is a file"):
            run(source, output, 1)
    assert content(source) == before


def test_unusable_sources_are_skipped_and_listed_once(source, out):
    images = source / "images"
    (images / "horse-0.png").unlink()
    (images / "horse-1.png").write_bytes((images / "horse-1.png").read_bytes()[:50])
    (images / "sports_ball-0.png").write_text("<html>")
    Image.new("RGB", (96, 64)).save(images / "sports_ball-1.png")
    tally = run(source, out, 30, give_up=8)
    causes = {
        "horse-0": "No such",
        "horse-1": "truncated",
        "sports_ball-0": "not a",
        "sports_ball-1": "48×32",
    }
    assert sorted(each["source"] for each in ledger(out) if each["verdict"] == "skipped") == sorted(
        tally.skipped
    )
    assert len(tally.skipped) == 4
    assert all(words in tally.skipped[f"{name}.png"] for name, words in causes.items())
    given_up = {category.object: why for category, why in tally.given_up.items()}
    assert (given_up["sports ball"], "horse" in given_up) == ("none of its source images can be used", False)
    assert tally.accepted == 30


def test_without_a_stated_size_boxes_are_cut_to_the_image_or_show_that_it_is_another(source, out):
    entries = json.loads((source / "pairs.json").read_text())[:2]
    for entry in entries:
        del entry["width"], entry["height"]
    (source / "pairs.json").write_text(json.dumps(entries))
    Image.new("RGB", (44, 29)).save(source / "images/bicycle-0.png")
    Image.new("RGB", (24, 16)).save(source / "images/bicycle-1.png")
    assert list(run(source, out, 8, sampling="balanced", max_bad=0.5, vary_layout=False).skipped) == [
        "bicycle-1.png"
    ]
    pairs = [pair for image in read_hico(out / "annotations/trainval_hico.json") for pair in image.pairs]
    assert max(max(pair.person[3], pair.object[3]) for pair in pairs) == 29
    assert max(pair.object[2] for pair in pairs) == 44


def test_a_half_copied_image_folder_is_refused_before_anything_is_written(source, out):
    for path in source.glob("images/bicycle-*"):
        path.unlink()
    with pytest.raises(InputError, match=r"8 of the 15 photos .* such as bicycle-0\.png"):
        run(source, out, 1)
    assert not out.exists()


def test_many_unusable_photos_stop_the_run(source, out):
    for path in source.glob("images/*"):
        Image.new("RGB", (96, 64)).save(path)
    with pytest.raises(InputError, match=r"5 of the 15 photos .* labelled at 48×32"):
        run(source, out, 5)


def test_a_photo_that_appears_or_is_mended_is_used_by_the_next_run(source, tmp_path, out):
    shutil.copytree(source / "images", tmp_path / "sound")
    (source / "images/sports_ball-0.png").unlink()
    (source / "images/sports_ball-1.png").write_text("half")
    assert "sports ball" in {category.object for category in run(source, out, 10).given_up}
    shutil.copytree(tmp_path / "sound", source / "images", dirs_exist_ok=True)
    tally = run(source, out, 20)
    assert (tally.skipped, tally.given_up) == ({}, {})
    assert {"sports_ball-0.png", "sports_ball-1.png"} <= tally.images_of.keys()


def test_a_count_that_the_photos_cannot_reach_is_refused_at_once(source, out):
    with pytest.raises(InputError, match="15 photos can make at most 30 images"):
        run(source, out, 31, max_per_source=2)
    assert not out.exists()


def test_a_disk_that_drops_out_stops_the_run_and_costs_no_source(source, tmp_path, out):
    def unmount(outcome, tally):
        if tally.tried == 3:
            (source / "images").rename(tmp_path / "away")

    with pytest.raises(HoifastError, match="has vanished"):
        run(source, out, 20, progress=unmount)
    (tmp_path / "away").rename(source / "images")
    assert run(source, out, 20).skipped == {}


def test_a_disk_that_fails_to_read_stops_the_run_and_costs_no_source(source, out, monkeypatch):
    def failing(path, read=Path.read_bytes):
        if path.parent == source / "images":
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    with monkeypatch.context() as patch, pytest.raises(HoifastError, match="Input/output error"):
        patch.setattr(Path, "read_bytes", failing)
        run(source, out, 5)
    assert run(source, out, 5).skipped == {}


def test_a_run_ends_when_every_category_is_given_up(tmp_path, out):
    source = write_source(tmp_path / "source", {"hold umbrella": 2, "fly kite": 1})
    (source / "pairs.json").write_text(json.dumps(json.loads((source / "pairs.json").read_text())[1:]))
    tally = run(source, out, 5, give_up=7)
    assert (tally.accepted, tally.tried, len(tally.given_up)) == (0, 14, 2)
    assert Counter(record["verdict"] for record in ledger(out))["object unknown to the detector"] == 7
