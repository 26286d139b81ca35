import hashlib
import shutil
import zipfile
from dataclasses import replace

import pytest
from click.testing import CliRunner

from hoifast import Pipeline
from hoifast.cli import main
from hoifast.errors import HoifastError
from hoifast.loading.bundle import MINI
from hoifast.loading.source import DEFAULT_MODEL, DEFAULT_MODELS
from hoifast.perception import maskrcnn, pose
from hoifast.perception.parts import PARTS
from tests.loading.conftest import COMMIT
from tests.loading.helpers import CHECKER, UNET, refused
from tests.support.checkpoints import random_pipeline, random_xl_pipeline
from tests.support.families import random_sd3

NAME, INPAINTING = "someone/tiny", DEFAULT_MODELS["inpaint"]
DETECTOR = f"rcnn-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"


@pytest.fixture(autouse=True)
def published(hub, folder, tiny_folder, tmp_path, monkeypatch):
    """The local hub also stands in for the hosts of the detector and the pose model."""
    random_pipeline(unet={"in_channels": 9}).save_pretrained(tmp_path / "inpainting")
    files, model = tmp_path / "files", (MINI / "pose.onnx").read_bytes()
    (files / "rtmposev1/onnx_sdk").mkdir(parents=True)
    (files / DETECTOR).write_bytes(b"weights")
    with zipfile.ZipFile(files / f"rtmposev1/onnx_sdk/{PARTS['body'].export}.zip", "w") as archive:
        archive.writestr("export/end2end.onnx", model)
    hub.models = {NAME: tiny_folder, DEFAULT_MODEL: folder, INPAINTING: tmp_path / "inpainting", "a/b": files}
    host = f"http://127.0.0.1:{hub.server_port}/a/b/resolve/main"
    monkeypatch.setattr(pose, "EXPORTS", host)
    monkeypatch.setattr(maskrcnn.fetch_weights, "__defaults__", (f"{host}/{DETECTOR}", "detector"))
    monkeypatch.setitem(PARTS, "body", replace(PARTS["body"], sha256=hashlib.sha256(model).hexdigest()))


def fetch(*arguments):
    result = CliRunner().invoke(main, ["fetch", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


def test_everything_starts_offline_from_a_moved_folder(hub, tmp_path, monkeypatch):
    names = fetch(tmp_path / "models", "--model", NAME, "--inpaint-model", INPAINTING)
    assert names[:2] == [f"{NAME}@{COMMIT}", f"{INPAINTING}@{COMMIT}"]
    assert CHECKER in hub.downloads
    assert not (tmp_path / "hub").exists()  # the usual cache

    moved = shutil.move(tmp_path / "models", tmp_path / "moved")
    monkeypatch.setenv("HOIFAST_MODELS", str(moved))
    hub.requests.clear()
    assert fetch("--model", NAME, "--inpaint-model", INPAINTING) == names
    assert maskrcnn.fetch_weights().read_bytes() == b"weights"
    options = {"inpaint_model": INPAINTING, "detector": MINI / "segmenter.onnx", "device": "cpu"}
    with Pipeline.load(NAME, **options) as pipeline:
        pipeline.warmup()
        assert pipeline.generate("a horse", steps=1, rounds=0).origin.revision == COMMIT
    assert not hub.requests


def test_fetching_again_mends_a_corrupt_file(hub, tiny_folder, tmp_path):
    fetch(tmp_path / "models", "--model", NAME, "--task", "generate")
    (file,) = (tmp_path / "models").rglob(UNET)
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    fetch(tmp_path / "models", "--model", NAME, "--task", "generate")
    assert file.read_bytes() == (tiny_folder / UNET).read_bytes()


def test_what_was_not_fetched_is_named_and_not_downloaded(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOIFAST_MODEL", NAME)
    fetch(tmp_path / "models", "--task", "generate")
    assert CHECKER not in hub.downloads
    monkeypatch.setenv("HOIFAST_MODELS", str(tmp_path / "models"))
    hub.requests.clear()
    with refused(DEFAULT_MODEL, "hoifast fetch", kind=HoifastError):
        Pipeline.load(device="cpu")
    with refused(PARTS["hands"].export, "hoifast fetch", kind=HoifastError):
        pose.fetch_model(PARTS["hands"])
    assert not hub.requests


@pytest.mark.parametrize("family", [random_xl_pipeline, random_sd3])
def test_sdxl_and_a_transformer_family_start_offline(family, hub, tmp_path, monkeypatch):
    family().save_pretrained(tmp_path / "other")
    hub.models[NAME] = tmp_path / "other"
    fetch(tmp_path / "models", "--model", NAME)
    monkeypatch.setenv("HOIFAST_MODELS", str(tmp_path / "models"))
    hub.requests.clear()
    with Pipeline.load(NAME, detector=MINI / "segmenter.onnx", device="cpu", engine="torch") as pipeline:
        pipeline.warmup()
        assert pipeline.generate("a horse", steps=1, rounds=0).origin.revision == COMMIT
    assert not hub.requests
