import shutil

import pytest
from click.testing import CliRunner

from hoifast.cli import main
from tests.support.checkpoints import random_pipeline
from tools.mini.render.datasets import write_dataset
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render


def forget_accelerator():
    """accelerate keeps one precision and device for a process, and these tests are many runs in one."""
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    forget_accelerator()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny random inpainting model, built like SD 2's, that predicts ε."""
    folder = tmp_path_factory.mktemp("base")
    unet = {"in_channels": 9, "use_linear_projection": True, "attention_head_dim": [1, 2, 2]}
    random_pipeline(unet=unet).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_dataset(folder, [render(seed, each, size=64) for seed, each in enumerate(INTERACTIONS)])
    return folder


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "scenes")


@pytest.fixture(scope="session")
def command(base, scenes):
    """The arguments of a short run. Later options replace earlier ones."""

    def arguments(stage, *more):
        annotations, own = {
            "controlnet": ("coco_instances.json", ["--embedding-channels", "4,4,8,8"]),
            "lora": ("trainval_hico.json", ["--rank", 4, "--alpha", 2]),
        }[stage]
        data = ["--annotations", scenes / annotations, "--images", scenes / "images", "--min-area", 1]
        run = [
            "--device",
            "cpu",
            "--steps",
            4,
            "--batch-size",
            4,
            "--learning-rate",
            1e-3,
            "--sample-every",
            0,
        ]
        return list(map(str, ["train", stage, "--model", base, *data, *run, *own, *more]))

    return arguments


@pytest.fixture(scope="session")
def train(command):
    def run(*arguments, code=0):
        result = CliRunner().invoke(main, command(*arguments), catch_exceptions=False)
        forget_accelerator()
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture(scope="session")
def trained(train, tmp_path_factory):
    """The adapter after each stage."""
    folders = {stage: tmp_path_factory.mktemp(stage) for stage in ("controlnet", "lora")}
    train("controlnet", "-o", folders["controlnet"])
    train("lora", "--adapter", folders["controlnet"], "-o", folders["lora"])
    return folders
