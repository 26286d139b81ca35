"""Base models as users have them: old folders, and hub models that change."""

import json
import shutil

import pytest

from hoifast.loading.adapter import CONTROLNET, Adapter
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.training.config import configure
from hoifast.training.settings import ControlNetRecipe, Data, Running
from tests.support.checkpoints import random_pipeline


@pytest.mark.parametrize(
    "stated", [{"sample_size": 32, "_diffusers_version": "0.6.0"}, {"sample_size": [8, 18]}]
)
def test_the_default_size_is_the_one_that_the_model_loads_with(base, scenes, tmp_path, stated):
    path = shutil.copytree(base, tmp_path / "model") / "unet/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))
    data = Data(annotations=scenes / "trainval_hico.json", images=scenes / "images")
    config = configure(
        ControlNetRecipe(min_area=1), data, Running(), tmp_path / "out", model=str(tmp_path / "model")
    )
    assert config.size == 8 * load_checkpoint(config.source).unet.config.sample_size


def test_both_stages_keep_to_their_commit_when_the_hub_model_is_updated(
    train, trained, base, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, old, new = tmp_path / "hub/models--some--model", "a" * 40, "b" * 40
    shutil.copytree(base, repository / "snapshots" / old)
    random_pipeline(unet={"in_channels": 9}, seed=1).save_pretrained(repository / "snapshots" / new)
    (repository / "refs").mkdir()
    options, adapter = ["--model", "some/model", "--work", tmp_path / "work"], tmp_path / "long"
    (repository / "refs/main").write_text(old)
    train("controlnet", *options, "-o", tmp_path / "short", "--steps", 2)
    (repository / "refs/main").write_text(new)
    train("controlnet", *options, "-o", adapter)
    assert (adapter / CONTROLNET).read_bytes() == (trained["controlnet"] / CONTROLNET).read_bytes()
    train("lora", *options, "--adapter", adapter, "--steps", 1)
    assert [stage["revision"] for stage in Adapter.open(adapter).manifest.training.values()] == [old, old]
