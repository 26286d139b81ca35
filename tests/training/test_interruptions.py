"""Kills, full disks, damaged checkpoints and other people's files."""

import errno
import json
import random
import resource
import shutil

import filelock
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from hoifast.cli import main
from hoifast.loading.adapter import CONTROLNET, LORA, Adapter
from hoifast.run_folder import LOCK
from hoifast.training import checkpoints


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def killed_in_export(trained, tmp_path):
    """The LoRA is in place, and the manifest is still the first stage's."""
    folder = shutil.copytree(trained["lora"], tmp_path / "adapter")
    shutil.copy(trained["controlnet"] / "adapter.json", folder)
    return folder


def test_a_run_killed_while_it_exports_its_lora_is_finished_by_the_same_command(
    train, trained, killed_in_export
):
    train("lora", "--adapter", killed_in_export)
    assert Adapter.open(killed_in_export).manifest == Adapter.open(trained["lora"]).manifest
    assert (killed_in_export / LORA).read_bytes() == (trained["lora"] / LORA).read_bytes()


def test_an_unlisted_lora_from_elsewhere_is_neither_replaced_nor_adopted(train, killed_in_export):
    save_file(
        {name: each + 1 for name, each in load_file(killed_in_export / LORA).items()}, killed_in_export / LORA
    )
    before = (killed_in_export / LORA).read_bytes()
    assert "holds other weights" in train("lora", "--adapter", killed_in_export, code=1).stderr
    assert (killed_in_export / LORA).read_bytes() == before
    assert "lora" not in Adapter.open(killed_in_export).manifest.training


def test_another_programs_adapter_json_is_not_replaced(train, tmp_path):
    (tmp_path / "adapter.json").write_text(json.dumps({"name": "mine"}))
    before = contents(tmp_path)
    assert "did not make" in train("controlnet", "-o", tmp_path, code=2).stderr
    assert contents(tmp_path) == before


def test_two_runs_cannot_train_into_one_adapter(train, tmp_path):
    with filelock.FileLock(tmp_path / "adapter" / LOCK):
        result = train("controlnet", "-o", tmp_path / "adapter", "--work", tmp_path / "work", code=2)
    assert "another run is writing" in result.stderr


@pytest.mark.parametrize("room", [10, 10_000], ids=["log", "checkpoint"])
def test_a_full_disk_is_one_line_and_the_run_resumes(train, trained, tmp_path, room):
    options = "controlnet", "--work", tmp_path / "work"
    train(*options, "-o", tmp_path / "short", "--steps", 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        said = train(*options, "-o", tmp_path / "long", code=1).stderr.splitlines()[-1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(errno.EFBIG) in said and "resume from the last checkpoint" in said
    assert "Resuming from step 2" in train(*options, "-o", tmp_path / "long").stderr
    assert (tmp_path / "long" / CONTROLNET).read_bytes() == (trained["controlnet"] / CONTROLNET).read_bytes()


def test_a_checkpoint_that_is_cut_or_edited_at_random_resumes_exactly_or_is_refused_untouched(
    command, train, trained, tmp_path
):
    train("controlnet", "-o", tmp_path / "short", "--work", tmp_path / "work", "--steps", 2)
    path = tmp_path / "work/controlnet" / checkpoints.NAME
    sound, rng = path.read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(sound[:8], "little")
    state = sound.index(b"hoifast_training"), sound.index(b"checksum") + 20
    damaged = [sound[: rng.randrange(len(sound))] for _ in range(2)]
    for start, end in [state] * 10 + [(8, header)] * 4 + [(header, len(sound))] * 2:
        at = rng.randrange(start, end)
        damaged.append(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
    damaged.append(sound.replace(rb"\"step\":2", rb"\"step\":3"))
    for number, content in enumerate(damaged):
        path.write_bytes(content)
        before, output = contents(tmp_path), tmp_path / str(number)
        arguments = command("controlnet", "-o", output, "--work", tmp_path / "work")
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        if result.exit_code:
            assert (result.exit_code, contents(tmp_path) == before) == (2, True), result.stderr
        else:
            expected = load_file(trained["controlnet"] / CONTROLNET)
            torch.testing.assert_close(load_file(output / CONTROLNET), expected, atol=0, rtol=0)


def test_annotations_that_are_left_out_are_counted(train, scenes, tmp_path):
    entries = json.loads((scenes / "trainval_hico.json").read_text())
    entries[0]["hoi_annotation"] *= 8
    entries[1]["hoi_annotation"].append({"subject_id": 0, "object_id": 9, "category_id": 77})
    entries[2]["annotations"][1]["bbox"] = [5, 5, 6, 6]
    (path := tmp_path / "pairs.json").write_text(json.dumps(entries))
    said = train(
        "controlnet", "-o", tmp_path / "out", "--annotations", path, "--min-area", 5, "--steps", 1
    ).stderr
    assert "1 of the 32 pairs" in said and "Left out 1 annotation whose" in said
