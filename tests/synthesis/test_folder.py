"""A data set's folder after users and their tools have been at it."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from hoifast import HoifastError, InputError
from hoifast.perception import DEFAULT_SCORER
from tests.synthesis.stand_ins import VERSION_1, content, ledger, publish, run

FORMATS = Path(__file__).parents[1] / "formats"
LEDGER = "candidates.jsonl"


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(folder, rng):
    """One edit of one file. An image is only cut, since removing one is the way to drop it."""
    files = [LEDGER] * 6 + ["dataset.json"] * 3 + ["annotations/trainval_hico.json", "summary.html"]
    path = folder / rng.choice([*files, rng.choice(sorted(folder.glob("images/*/*")))])
    data = path.read_bytes()
    lines, at = data.splitlines(keepends=True), rng.randrange(len(data))
    first, second = rng.randrange(len(lines)), rng.randrange(len(lines))
    swapped = list(lines)
    swapped[first], swapped[second] = lines[second], lines[first]
    edits = {
        "cut": data[:at],
        "cut the tail": data[: -rng.randrange(1, 300)],
        "empty": b"",
        "lose a line": b"".join(lines[:first] + lines[first + 1 :]),
        "double a line": b"".join(lines[: first + 1] + lines[first:]),
        "swap two lines": b"".join(swapped),
        "flip a bit": data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
        "save on Windows": b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        "add a blank line": b"".join([*lines[:first], b"\n", *lines[first:]]),
        "remove": None,
    }
    kind = rng.choice(["cut", "empty"] if path.suffix == ".png" else list(edits))
    path.unlink()
    if edits[kind] is not None:
        path.write_bytes(edits[kind])
    return path.name, kind


def meaning(folder):
    return content(folder) | {LEDGER: ledger(folder)}


def test_a_folder_that_is_cut_or_edited_at_random_resumes_exactly_or_is_refused_untouched(source, tmp_path):
    run(source, tmp_path / "part", 5, give_up=4)
    run(source, tmp_path / "whole", 7, give_up=4)
    whole, fates = meaning(tmp_path / "whole"), Counter()
    for seed in range(120):
        folder = shutil.copytree(tmp_path / "part", tmp_path / str(seed))
        edit, before = damage(folder, random.Random(seed)), everything(folder)
        try:
            run(source, folder, 7, give_up=4)
        except InputError as error:
            assert everything(folder) == before, edit
            assert "delete" not in str(error), edit
            fates["refused"] += 1
        else:
            assert meaning(folder) == whole, edit
            fates["resumed"] += 1
    assert min(fates["refused"], fates["resumed"]) > 25


@pytest.mark.parametrize("keep", [slice(0), slice(2, None), slice(-1)], ids=["empty", "headless", "cut"])
def test_a_version_1_ledger_is_trusted_only_as_far_as_a_kill_explains(source, out, keep):
    shutil.copytree(FORMATS / "synthesis-1", out)
    (out / LEDGER).write_text("".join((out / LEDGER).read_text().splitlines(keepends=True)[keep]))
    before = everything(out)
    if keep == slice(-1):
        assert run(source, out, 2, **VERSION_1).accepted == 2
    else:
        with pytest.raises(InputError, match=r"no line for 2 of the images|lacks lines"):
            run(source, out, 4, **VERSION_1)
        assert everything(out) == before


def test_the_images_of_another_data_set_are_left_alone(source, out):
    run(source, out, 2)
    (other := out / "images/train2015/synth_7_00000003.png").write_text("merged in")
    assert run(source, out, 4).accepted == 4 and other.read_text() == "merged in"


def test_a_version_1_data_set_says_which_settings_continue_it(source, tmp_path, out):
    before = everything(shutil.copytree(FORMATS / "synthesis-1", out))
    with pytest.raises(
        InputError, match=r"max-per-source was 0, .*vary-layout was False, .*prompt-syntax was"
    ):
        run(source, out, 4)
    assert everything(out) == before
    for count in 4, 80:
        tally = run(source, out, count, **VERSION_1)
    run(source, tmp_path / "whole", 80, **VERSION_1)
    ours, theirs = (
        [
            {key: line.get(key) for key in ("source", "seed", "boxes", "verdict", "made")}
            for line in ledger(each)
        ]
        for each in (out, tmp_path / "whole")
    )
    assert ours == theirs and max(tally.images_of.values()) > 30


def test_a_version_2_data_set_is_continued_with_the_draws_that_it_would_have_had(source, tmp_path, out):
    shutil.copytree(FORMATS / "synthesis-2", out)
    for folder in out, tmp_path / "whole":
        run(source, folder, 6)
    ours, theirs = (
        [
            line | {"cause": None, "checksum": None} for line in ledger(each)
        ]  # it gave no cause for a rejection
        for each in (out, tmp_path / "whole")
    )
    assert ours == theirs


def test_a_newer_version_is_refused(source, out):
    shutil.copytree(FORMATS / "synthesis-2", out)
    manifest = json.loads((out / "dataset.json").read_text())
    (out / "dataset.json").write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(InputError, match="version 3: upgrade hoifast"):
        run(source, out, 6)


def test_a_data_set_keeps_to_its_commits_when_the_hub_models_are_updated(source, tmp_path, out):
    def commits(spec):
        return {spec.inpainting.revision, spec.detector.revision, spec.scorer.revision}

    specs = []
    run(source, out, 2)
    publish(source / "hub", "b" * 40)
    run(source, out, 4, loaded=specs.append)
    run(source, tmp_path / "new", 1, loaded=specs.append)
    assert list(map(commits, specs)) == [{"a" * 40}, {"b" * 40}]
    with pytest.raises(InputError, match="revision was 'aaaa"):
        run(source, out, 5, models={"revision": "b" * 40})


def forget_scorer(source):
    shutil.rmtree(source / "hub" / f"models--{DEFAULT_SCORER.replace('/', '--')}")


def test_a_version_1_data_set_loads_no_scorer_unless_one_is_named(source, out):
    shutil.copytree(FORMATS / "synthesis-1", out)
    specs = []
    for count in 3, 4:
        assert run(source, out, count, loaded=specs.append, **VERSION_1).accepted == count
    assert [spec.scorer for spec in specs] == [None, None]


def test_a_new_data_set_does_without_a_default_scorer_that_cannot_be_had(source, out, caplog):
    forget_scorer(source)
    specs = []
    run(source, out, 2, loaded=specs.append)
    assert "no verb scores: cannot download" in caplog.text
    publish(source / "hub", "a" * 40)
    assert run(source, out, 4, loaded=specs.append).accepted == 4
    assert [spec.scorer for spec in specs] == [None, None]


@pytest.mark.parametrize("options", [{"verb_score": 0.3}, {"models": {"scorer": DEFAULT_SCORER}}, {}])
def test_a_scorer_that_was_asked_for_or_has_scored_is_required(source, out, options):
    if not options:
        run(source, out, 2)
    forget_scorer(source)
    with pytest.raises(HoifastError, match="cannot download"):
        run(source, out, 4, **options)
