import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hoifast.loading.source import Lora, locate
from tests.loading.helpers import CHECKER, TEXT, UNET, VAE, cut_off, edit_json, refused, save

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3438167540\n"
CONV_IN = "model.diffusion_model.input_blocks.0.0.weight"
LORA = {"lora_unet_conv_in.lora_down.weight": torch.ones(1)}


def test_a_folder_is_found_by_a_relative_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    found = locate("model")
    assert (found.path, found.inpainting) == (folder, False)
    assert set(found.files) == {folder / file for file in (UNET, VAE, "unet/config.json", "vae/config.json")}


def test_locating_imports_no_heavy_library(folder):
    script = (
        "import sys; from hoifast.loading import hub, source; source.locate(sys.argv[1]);"
        "print(sorted({'torch', 'diffusers', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "[]\n"


def test_input_channels_tell_the_task(folder):
    edit_json(folder / "unet/config.json", in_channels=9)
    assert locate(folder).inpainting
    edit_json(folder / "unet/config.json", in_channels=8)
    with refused("8 input channels"):
        locate(folder)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "sd15",
        "./a",
        "../a",
        "/no/such",
        "~nobody-here/a",
        "a/b/c",
        "model/typo",
        "a/b.safetensors",
        "a\nb",
        "a/b--c",
        Path("a/b"),
        pytest.param("x" * 5000, id="long"),
    ],
)
def test_a_mistyped_path_is_not_looked_up_on_the_hub(name, folder, hub, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with refused("no file or folder"):
        locate(name)
    assert not hub.requests


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"_class_name": "StableDiffusionXLPipeline"}, "text_encoder_2"),
        ({"scheduler": ["diffusers", "EDMEulerScheduler"]}, "EDM"),
        ({"_class_name": "StableDiffusion3Pipeline"}, "StableDiffusion3Pipeline"),
        ({"_class_name": "FluxPipeline"}, "FluxPipeline"),
        ({"_class_name": ["my_pipeline", "Mine"]}, "Mine"),
        ({"unet": ["my_unet", "MyUNet"]}, "MyUNet"),
        ({"text_encoder": [None, None]}, "text_encoder"),
    ],
)
def test_other_pipelines_are_refused_by_name(folder, changes, word):
    edit_json(folder / "model_index.json", **changes)
    with refused(word, "1.x, 2.x or XL"):
        locate(folder)


@pytest.mark.parametrize(
    "file", ["model_index.json", UNET, TEXT, "vae/config.json", "scheduler/scheduler_config.json"]
)
def test_a_missing_damaged_or_pointer_file_is_named(folder, file):
    cut_off(folder / file)
    with refused(file, "again"):
        locate(folder)
    (folder / file).write_text(POINTER)
    with refused(file, "git lfs pull"):
        locate(folder)
    (folder / file).unlink()
    with refused(file):
        locate(folder)


def test_a_tokenizer_needs_its_vocabulary(folder):
    (folder / "tokenizer/tokenizer.json").unlink()
    with refused("vocab.json"):
        locate(folder)


def test_a_folder_of_pickles_is_refused(folder):
    (folder / UNET).rename((folder / UNET).with_suffix(".bin"))
    with refused("unet", "pickle"):
        locate(folder)


@pytest.mark.parametrize("leftover", ["safety_checker/pytorch_model.bin", "elsewhere"])
def test_a_declared_checker_must_be_there_unless_it_is_off(folder, leftover):
    (folder / CHECKER).rename(folder / leftover)
    with refused("--no-safety-checker"):
        locate(folder)
    assert locate(folder, safety_checker=False).safety_checker is None


@pytest.mark.parametrize("take", [locate, Lora])
@pytest.mark.parametrize("name", ["a.ckpt", "a.bin", "a.pt", "renamed.safetensors"])
def test_pickles_are_refused(tmp_path, take, name):
    torch.save({"a": torch.ones(1)}, tmp_path / name)
    with refused(name, "pickle"):
        take(tmp_path / name)


@pytest.mark.parametrize("take", [locate, Lora])
def test_broken_single_files_are_refused(tmp_path, take):
    path = save(tmp_path / "a.safetensors", {CONV_IN: torch.ones(64, 4, 3, 3)})
    cut_off(path)
    for content, words in [
        (path.read_bytes(), "cut off"),
        (b"", "cut off"),
        (POINTER.encode(), "git-lfs"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
    ]:
        path.write_bytes(content)
        with refused(words):
            take(path)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ([CONV_IN, "conditioner.embedders.0.model.ln_final.bias"], "refiner"),
        (["model.diffusion_model.joint_blocks.0.x_block.attn.qkv.bias"], "SD 3"),
        (["double_blocks.0.img_attn.qkv.bias"], "FLUX"),
        (list(LORA), "--lora"),
        (["unet.mid_block.attentions.0.proj_in.lora_A.weight"], "--lora"),
        (["decoder.conv_in.weight"], "not a whole model"),
        ([CONV_IN, "first_stage_model.quant_conv.bias"], "no text encoder"),
    ],
)
def test_other_single_files_are_refused_by_name(tmp_path, keys, words):
    with refused(words):
        locate(save(tmp_path / "a.safetensors", dict.fromkeys(keys, torch.ones(1, 4))))


def test_a_folder_takes_no_other_configs(folder):
    with refused("--model-config"):
        locate(folder, config=folder)


def test_a_lora_is_a_path_and_perhaps_a_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = save(tmp_path / "a:b" / "v1.2.safetensors", LORA)
    odd = shutil.copy(plain, tmp_path / "a:b" / "v1.2.safetensors:3")
    assert Lora.parse("a:b/v1.2.safetensors") == Lora(plain, 1.0)
    assert Lora.parse(f"{plain}:-0.5") == Lora(plain, -0.5)
    assert Lora.parse(f"{plain}:3") == Lora(odd, 1.0)
    assert Lora.parse(f"{odd}:2") == Lora(odd, 2.0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a.safetensors:nan", "finite"),
        ("a.safetensors:-inf", "finite"),
        ("a.safetensors:strong", "not a number"),
        ("b.safetensors:0.5", "b.safetensors"),
        ("model", "cannot read"),
        (f"model/{UNET}", "no LoRA weights"),
    ],
)
def test_bad_loras_are_refused(folder, monkeypatch, text, words):
    monkeypatch.chdir(folder.parent)
    save(folder.parent / "a.safetensors", LORA)
    with refused(words):
        Lora.parse(text)
