"""Whole runs of the two commands."""

import json
import os
import shutil
import socket
import subprocess
import sys

import filelock
import pytest
import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hoifast.loading.adapter import CONTROLNET, LORA, Adapter
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.pretrained import load_part
from hoifast.loading.source import locate
from hoifast.run_folder import LOCK
from hoifast.training import checkpoints, samples
from tests.support.checkpoints import random_pipeline

WEIGHTS = {"controlnet": CONTROLNET, "lora": LORA}


def weights(folder, stage="controlnet"):
    return load_file(folder / WEIGHTS[stage])


def moments(folder):
    """AdamW's average of the gradients. The weights would hide a wrong scale, which Adam divides out."""
    tensors = load_file(folder / "training/controlnet" / checkpoints.NAME)
    return torch.cat(
        [each.flatten() for name, each in sorted(tensors.items()) if name.startswith("exp_avg/")]
    )


def gap(first, second):
    return (moments(first) - moments(second)).norm() / moments(second).norm()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(result):
    (line,) = result.stderr.splitlines()
    return line


def test_plain_diffusers_and_peft_load_what_hoifast_loads(base, trained):
    folder, adapter = trained["lora"], Adapter.open(trained["lora"])
    assert (folder / CONTROLNET).read_bytes() == (trained["controlnet"] / CONTROLNET).read_bytes()
    controlnet, info = ControlNetModel.from_pretrained(folder / "controlnet", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(
        controlnet.state_dict(), load_part(ControlNetModel, adapter.controlnet).state_dict()
    )

    plain, with_peft, with_diffusers = (UNet2DConditionModel.from_pretrained(base / "unet") for _ in range(3))
    with_peft = PeftModel.from_pretrained(with_peft, folder / "lora")
    with_diffusers.load_lora_adapter(
        folder / "lora", weight_name="adapter_model.safetensors", prefix="base_model.model"
    )
    inputs = torch.randn(1, 9, 8, 8), 500, torch.randn(1, 77, 16)
    expected = load_checkpoint(locate(base), [adapter.lora]).unet(*inputs).sample
    assert (plain(*inputs).sample - expected).abs().max() > 1e-3
    for unet in with_peft, with_diffusers:
        torch.testing.assert_close(unet(*inputs).sample, expected, atol=1e-5, rtol=0)


def test_the_manifest_records_both_stages_and_no_path(base, trained):
    manifest = Adapter.open(trained["lora"]).manifest
    assert manifest.base_model == base.name and Adapter.open(trained["controlnet"]).lora is None
    assert [each["examples"] for each in manifest.training.values()] == [6, 10]
    assert not any(str(base.parent) in path.read_text() for path in trained["lora"].rglob("*.json"))


def test_a_lora_joins_its_controlnet_in_place(train, trained, tmp_path):
    folder = shutil.copytree(trained["controlnet"], tmp_path / "adapter")
    assert train("lora", "--adapter", folder, "--save-dtype", "fp16").stdout == f"{folder}\n"
    expected = {name: each.half() for name, each in weights(trained["lora"], "lora").items()}
    torch.testing.assert_close(weights(folder, "lora"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("controlnet", []),
        ("lora", []),
        ("controlnet", ["--cache-latents", "--schedule", "cosine", "--precision", "bf16"]),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(train, trained, tmp_path, monkeypatch, stage, options):
    options = [stage, *options, *(["--adapter", trained["controlnet"]] if stage == "lora" else [])]
    train(*options, "-o", tmp_path / "unbroken")
    work = tmp_path / "broken/training" / stage

    def dies_writing_the_second(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if (work / checkpoints.NAME).exists():
            os.truncate(path, 1000)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", dies_writing_the_second)
        train(*options, "-o", tmp_path / "broken", "--checkpoint-every", 2, code=1)
    assert not (tmp_path / "broken" / stage).exists()
    (work / f".{'a' * 32}.part").mkdir()
    (work / ".tmp-of-another-program").touch()
    assert "Resuming from step 2" in train(*options, "-o", tmp_path / "broken").stderr
    assert not list(work.glob("*.part")) and (work / ".tmp-of-another-program").exists()
    torch.testing.assert_close(
        weights(tmp_path / "broken", stage), weights(tmp_path / "unbroken", stage), atol=0, rtol=0
    )


def test_a_finished_run_can_be_extended_and_samples_change_nothing(train, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(samples.PAPER, "num_inference_steps", 2)
    train("controlnet", "-o", tmp_path / "short", "--steps", 2)
    train("controlnet", "-o", tmp_path / "long", "--work", tmp_path / "short/training", "--sample-every", 3)
    torch.testing.assert_close(weights(tmp_path / "long"), weights(trained["controlnet"]), atol=0, rtol=0)
    board = EventAccumulator(str(tmp_path / "short/training/controlnet")).Reload()
    assert [each.step for each in board.Scalars("loss")] == [2, 4]
    assert [(each.step, each.width, each.height) for each in board.Images("samples")] == [
        (3, 256, 128),
        (4, 256, 128),
    ]


def test_accumulation_checkpointing_and_workers_change_only_rounding(train, trained, tmp_path):
    train("controlnet", "-o", tmp_path, "--accumulate", 2, "--gradient-checkpointing", "--workers", 1)
    assert gap(tmp_path, trained["controlnet"]) < 1e-3


def test_two_processes_train_what_one_does(command, train, tmp_path, scenes):
    options = ["controlnet", "--annotations", scenes / "trainval_hico.json", "--cache-latents"]
    train(*options, "-o", tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port} -m hoifast"
    )
    arguments = [*launch.split(), *command(*options, "-o", tmp_path / "two", "--accumulate", 2)]
    done = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and "2 × cpu" in done.stderr, done.stderr
    assert done.stdout == f"{tmp_path / 'two'}\n"
    assert gap(tmp_path / "two", tmp_path / "one") < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_trains_resumes_and_samples(train, tmp_path, precision):
    options = [
        "--device",
        "auto",
        "--precision",
        precision,
        "--sample-every",
        10,
        "--work",
        tmp_path / "work",
    ]
    train("controlnet", *options, "-o", tmp_path / "short", "--steps", 10)
    assert "Resuming" in train("controlnet", *options, "-o", tmp_path / "long", "--steps", 20).stderr
    train("lora", *options, "--adapter", tmp_path / "long", "--steps", 20)
    assert all(each.any() for each in weights(tmp_path / "long", "lora").values())


def test_bad_images_are_reported_and_passed_over_up_to_a_limit(train, own_scenes, tmp_path):
    images = own_scenes / "images"
    (images / "mini_00000001.png").unlink()
    os.truncate(images / "mini_00000002.png", 500)
    options = ["controlnet", "--images", images, "--steps", 3]
    assert "too many images" in train(*options, "-o", tmp_path / "a", "--max-bad", 0.2, code=2).stderr
    said = train(*options, "-o", tmp_path / "b", "--max-bad", 0.4).stderr
    assert "1 of 6 images, such as mini_00000001.png" in said and said.count("mini_00000002.png") == 1
    for path in images.iterdir():
        path.write_text("<html>")
    assert "almost none" in train(*options, "-o", tmp_path / "c", "--max-bad", 1, code=2).stderr


def test_a_run_that_diverges_stops_and_keeps_its_last_sound_checkpoint(train, tmp_path):
    options = "-o", tmp_path, "--learning-rate", 1e30, "--checkpoint-every", 1
    assert "diverged" in train("controlnet", *options, code=1).stderr
    assert moments(tmp_path).isfinite().all() and not (tmp_path / "controlnet").exists()


def test_running_out_of_memory_says_what_to_change(train, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("hoifast.training.networks.ControlledUNet.forward", exhausted)
    assert "higher --accumulate" in train("controlnet", "-o", tmp_path, code=1).stderr.splitlines()[-1]


class TestRefusals:
    @pytest.fixture(autouse=True)
    def no_model_loads(self, trained, monkeypatch):
        monkeypatch.delattr("hoifast.training.trainer.load_checkpoint")

    @pytest.fixture
    def resume(self, train, trained, tmp_path):
        work = shutil.copytree(trained["controlnet"] / "training", tmp_path / "work")
        return lambda *more: refusal(
            train("controlnet", "-o", tmp_path / "new", "--work", work, *more, code=2)
        )

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            (["--learning-rate", 0.5], "learning-rate was 0.001, and is now 0.5"),
            (["--schedule", "cosine"], "schedule was 'constant'"),
            (["--seed", 1], "seed was 0, and is now 1"),
            (["--steps", 3], "past 3"),
            (["--learning-rate", "nan"], "finite"),
            (["--size", 60], "multiple of 8"),
            (["--embedding-channels", "4,x"], "integer"),
            (["--embedding-channels", "4,4"], "4 levels"),
            (["--embedding-channels", "4,4,4,100000000"], "1280"),
            (["--batch-size", 10**8], "65536"),
            (["--accumulate", 3], "does not split"),
            (["-o", __file__], "cannot write"),
            (["-o", "same", "--work", "same"], "own folder"),
            (["--precision", "fp16", "--work", "unused"], "needs a GPU"),
            (["--images", "nowhere"], "no folder"),
            (["--annotations", "nothing.json"], "cannot be read"),
        ],
    )
    def test_bad_or_changed_options_are_refused_on_resuming(self, resume, options, message):
        assert message in resume(*options)

    def test_a_gpu_that_is_asked_for_and_missing(self, resume, monkeypatch):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        assert "no device 'cuda'" in resume("--device", "cuda")

    def test_other_data_or_another_model(self, resume, own_scenes, tiny_folder, tmp_path):
        assert "(data was" in resume("--captions", own_scenes / "coco_captions.json")
        shutil.copy(own_scenes / "images/mini_00000002.png", own_scenes / "images/mini_00000001.png")
        assert "(data was" in resume("--images", own_scenes / "images")
        random_pipeline(unet={"in_channels": 9}, seed=1).save_pretrained(tmp_path / "model")
        assert "(model was" in resume("--model", tmp_path / "model")
        assert "no inpainting checkpoint" in resume("--model", tiny_folder)

    def test_a_checkpoint_that_is_cut_off_newer_foreign_or_a_pickle(self, resume, tmp_path):
        path = tmp_path / "work/controlnet" / checkpoints.NAME
        os.truncate(path, path.stat().st_size - 1)
        assert "cut off" in resume()
        save_file({}, path, {"hoifast_training": json.dumps({"version": 2})})
        assert "upgrade hoifast" in resume()
        save_file({}, path)
        assert "not a checkpoint" in resume()
        torch.save({}, path)
        assert "pickle" in resume()

    def test_a_work_folder_one_level_off(self, train, trained, tmp_path):
        adapter = shutil.copytree(trained["controlnet"], tmp_path / "adapter")
        before, lora = contents(adapter), ["lora", "--adapter", adapter]
        for stage, work in (lora, adapter), (["controlnet"], adapter / "training/controlnet"):
            result = train(*stage, "-o", tmp_path / "new", "--work", work, code=2)
            assert refusal(result).endswith(f"--work {adapter / 'training'}")
        assert contents(adapter) == before

    def test_a_work_folder_in_use(self, resume, tmp_path):
        with filelock.FileLock(tmp_path / "work/controlnet" / LOCK):
            assert "another run" in resume()

    def test_an_adapter_is_never_overwritten(self, train, trained, tmp_path):
        other = shutil.copytree(trained["controlnet"], tmp_path / "other")
        save_file({"x": torch.zeros(1)}, other / CONTROLNET)
        before = contents(trained["controlnet"]), contents(trained["lora"])
        for arguments in (
            ["controlnet", "-o", trained["controlnet"]],
            ["lora", "--adapter", trained["lora"]],
            ["lora", "--adapter", other, "-o", trained["controlnet"]],
        ):
            assert "already has a trained" in refusal(train(*arguments, code=2))
        assert (contents(trained["controlnet"]), contents(trained["lora"])) == before

    def test_an_adapter_for_another_architecture(self, train, trained):
        result = train("lora", "--adapter", trained["controlnet"], "--model", "mini", code=2)
        assert "another architecture" in refusal(result)

    def test_a_missing_extra_is_named(self, train, tmp_path, monkeypatch):
        monkeypatch.setattr("hoifast.errors.find_spec", lambda _: None)
        assert 'pip install "hoifast[train]"' in refusal(train("controlnet", "-o", tmp_path, code=1))
