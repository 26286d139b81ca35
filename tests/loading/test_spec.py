import shutil

import torch
from huggingface_hub import constants

from hoifast.errors import HoifastError
from hoifast.loading.spec import ModelSpec
from tests.loading.conftest import COMMIT
from tests.loading.helpers import edit_json, refused, save

NAME = "someone/tiny"
NEWER = "beef" + "0" * 36


def test_a_resumed_run_keeps_to_its_revision_after_the_model_is_updated(hub, folder, tmp_path):
    hub.models[NAME] = folder
    stored = ModelSpec.of(model=NAME).fingerprint()
    assert (stored["model"], stored["revision"]) == (NAME, COMMIT)
    assert hub.downloads == ["model_index.json"]

    newer = shutil.copytree(folder, tmp_path / "newer")
    edit_json(newer / "unet/config.json", sample_size=24)
    hub.models[NAME], hub.commit, hub.history[COMMIT] = newer, NEWER, folder
    shutil.rmtree(constants.HF_HUB_CACHE)  # as on another machine

    assert ModelSpec.of(model=NAME).fingerprint()["revision"] == NEWER
    resumed = ModelSpec.of(model=NAME).pinned(stored["revision"])
    assert resumed.fingerprint() == stored
    source = resumed.locate()
    assert source.revision == COMMIT
    assert source.unet.config.read_bytes() == (folder / "unet/config.json").read_bytes()
    assert ModelSpec.of(model=NAME, revision=NEWER).pinned(COMMIT).revision == NEWER


def test_a_revision_may_follow_the_name(hub, folder):
    hub.models[NAME] = folder
    assert ModelSpec.of(model=f"{NAME}@{COMMIT}") == ModelSpec.of(model=NAME, revision=COMMIT)
    with refused(NAME, "no such revision", kind=HoifastError):
        ModelSpec.of(model=f"{NAME}@v9").locate()


def test_a_local_model_has_no_revision(folder):
    spec = ModelSpec.of(model=folder)
    assert spec.pinned(COMMIT) == spec
    assert spec.fingerprint()["revision"] is None
    with refused("--revision", "hub name"):
        ModelSpec.of(model=folder, revision=COMMIT)


def test_a_mistyped_path_with_an_at_sign_is_named_whole():
    with refused("me@home/sd.safetensors"):
        ModelSpec.of(model="me@home/sd.safetensors")


def test_additions_change_the_fingerprint_and_are_absent_where_unused(folder, tiny_folder, tmp_path):
    usual = ModelSpec.of(model=folder).fingerprint()
    word = save(tmp_path / "word.safetensors", {"emb_params": torch.ones(1, 16)})
    for name, value in {"vae": tiny_folder, "clip_skip": 2, "embeddings": word}.items():
        assert ModelSpec.of(model=folder, **{name: value}).fingerprint().keys() - usual.keys() == {name}
