import shutil

import pytest
from huggingface_hub import constants, file_download

from hoifast.errors import HoifastError
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.source import DEFAULT_MODEL, locate
from tests.loading.helpers import CHECKER, TEXT, UNET, VAE, assert_same_networks, cut_off, edit_json, refused

NAME = "someone/tiny"
TWINS = (
    "v1-5-pruned.safetensors",
    "v1-5-pruned.ckpt",
    "unet/diffusion_pytorch_model.bin",
    "unet/diffusion_pytorch_model.fp16.safetensors",
    "unet/diffusion_pytorch_model.non_ema.safetensors",
    "unet/my_unet.py",
)


@pytest.fixture(autouse=True)
def published(hub, folder):
    for twin in TWINS:
        shutil.copy(folder / UNET, folder / twin)
    (folder / "tokenizer/special_tokens_map.json").write_text('{"pad_token": "<|endoftext|>"}')
    hub.models[NAME] = folder


def weights_among(files):
    return sorted(file for file in files if not file.endswith(".json"))


def test_only_what_is_needed_is_downloaded_and_only_once(hub, original):
    assert_same_networks(load_checkpoint(locate(NAME, safety_checker=False)), original)
    assert weights_among(hub.downloads) == [TEXT, UNET, VAE]
    assert "tokenizer/special_tokens_map.json" in hub.downloads

    hub.downloads.clear()
    source = locate(NAME)
    assert weights_among(hub.downloads) == [CHECKER]

    hub.requests.clear()
    assert locate(NAME) == source
    assert not hub.requests


def test_fp16_is_taken_where_there_is_nothing_else(hub, folder):
    (folder / UNET).unlink()
    assert locate(NAME).unet.weights[0].name == "diffusion_pytorch_model.fp16.safetensors"
    hub.requests.clear()
    locate(NAME)
    assert not hub.requests


def test_an_fp16_run_downloads_fp16_files_and_a_later_fp32_run_does_not_settle_for_them(hub, original):
    assert_same_networks(load_checkpoint(locate(NAME, safety_checker=False, half=True)), original)
    assert weights_among(hub.downloads) == [TEXT, TWINS[3], VAE]
    hub.failures[NAME] = (503, "")
    assert locate(NAME, safety_checker=False).unet.variant == "fp16"  # all that there is without the hub
    hub.failures.clear()
    assert locate(NAME, safety_checker=False).unet.variant is None


@pytest.mark.parametrize(
    ("gone", "mirror"),
    [
        ("stabilityai/stable-diffusion-2-inpainting", "sd2-community/stable-diffusion-2-inpainting"),
        ("runwayml/stable-diffusion-v1-5", DEFAULT_MODEL),
    ],
)
def test_a_withdrawn_model_has_its_mirror_named(gone, mirror):
    with refused(gone, mirror, kind=HoifastError):
        locate(gone)


@pytest.mark.parametrize("file", ["tokenizer/special_tokens_map.json", VAE, CHECKER])
def test_an_interrupted_download_is_finished_by_the_next_run(hub, original, file):
    hub.failures[file] = (403, "")
    with refused(NAME, "--model DIR", "--model mini", kind=HoifastError):
        locate(NAME)
    hub.failures.clear()
    source = locate(NAME)
    assert (source.path / file).is_file()
    assert len(hub.downloads) == len(set(hub.downloads))
    assert_same_networks(load_checkpoint(source), original)


def test_a_damaged_file_in_the_cache_is_fetched_again(hub, original):
    cut_off((locate(NAME).path / UNET).resolve())
    hub.downloads.clear()
    assert_same_networks(load_checkpoint(locate(NAME)), original)
    assert hub.downloads == [UNET]


@pytest.mark.parametrize("links", [True, False], ids=["links", "copies, as on Windows"])
def test_a_corrupt_download_of_the_right_length_is_never_kept(hub, original, monkeypatch, links):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: links)
    hub.corrupted = [UNET, UNET, "vae/config.json"]
    with refused(UNET, "damaged", kind=HoifastError):
        locate(NAME)
    assert_same_networks(load_checkpoint(locate(NAME)), original)
    assert not hub.corrupted


def test_an_export_is_named_as_one(folder):
    (folder / UNET).rename(folder / "unet/openvino_model.xml")
    (folder / TWINS[3]).unlink()
    with refused("OpenVINO", "original"):
        locate(folder)


def test_failures_name_their_cause(hub, monkeypatch):
    remedies = ("--model DIR", "--model mini")
    with refused("someone/typo", "neither a folder", *remedies, kind=HoifastError):
        locate("someone/typo")
    hub.failures["model_index.json"] = (401, "GatedRepo")
    with refused(NAME, "gated", *remedies, kind=HoifastError):
        locate(NAME)
    hub.failures[NAME] = (503, "")
    with refused(NAME, "503", *remedies, kind=HoifastError):
        locate(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused(NAME, "HF_HUB_OFFLINE", *remedies, kind=HoifastError):
        locate(NAME)


def test_an_unusable_model_is_refused_before_its_weights_are_downloaded(hub, folder):
    (folder / UNET).unlink()
    (folder / "unet/diffusion_pytorch_model.fp16.safetensors").unlink()
    with refused(NAME, "pickle"):
        locate(NAME)
    edit_json(folder / "model_index.json", _class_name="StableDiffusionUpscalePipeline")
    hub.models["someone/upscaler"] = folder
    with refused("StableDiffusionUpscalePipeline"):
        locate("someone/upscaler")
    hub.models["someone/part"] = folder / "vae"
    with refused("layout"):
        locate("someone/part")
    assert set(hub.downloads) == {"model_index.json"}


def test_a_clone_does_not_hide_the_default_model(hub, folder, monkeypatch):
    hub.models[DEFAULT_MODEL] = folder
    monkeypatch.chdir(folder.parent)
    (folder.parent / "stable-diffusion-v1-5").mkdir()
    assert locate(DEFAULT_MODEL).path.is_relative_to(constants.HF_HUB_CACHE)
