"""What earlier releases stored. `training-1` holds a checkpoint, with the model and data that made it."""

import shutil
from pathlib import Path

import torch
from click.testing import CliRunner
from diffusers import ControlNetModel
from safetensors.torch import load_file

from hoifast.cli import main
from hoifast.loading.adapter import LORA, Adapter
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.pretrained import load_part
from hoifast.loading.source import locate

FORMATS = Path(__file__).parents[1] / "formats"
ADAPTER, RUN = FORMATS / "adapter-1", FORMATS / "training-1"


def test_an_adapter_of_version_1_loads():
    adapter, source = Adapter.open(ADAPTER), locate(RUN / "base")
    plain, tuned = load_checkpoint(source).unet, load_checkpoint(source, [adapter.lora]).unet
    adapter.check_fits(plain.config)
    assert load_part(ControlNetModel, adapter.controlnet).controlnet_mid_block.weight.any()

    name, factors = "mid_block.resnets.0.conv1", load_file(ADAPTER / LORA)
    down, up = (factors[f"base_model.model.{name}.lora_{each}.weight"] for each in "AB")
    change = tuned.get_submodule(name).weight - plain.get_submodule(name).weight
    assert change.abs().max() > 1e-3
    torch.testing.assert_close(change, 2 * up * down)  # rank 1, alpha 2


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    def resume(steps):
        data = ["--model", RUN / "base", "--annotations", RUN / "pairs.json", "--images", RUN / "images"]
        folders = ["--adapter", ADAPTER, "--work", tmp_path / "work", "-o", tmp_path / str(steps)]
        recipe = f"--steps {steps} --batch-size 2 --learning-rate 0.01 --rank 1 --alpha 2 --sample-every 0"
        arguments = ["train", "lora", "--device", "cpu", *data, *folders, *recipe.split()]
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0 and "Resuming from step 2" in result.stderr, result.output
        return load_file(tmp_path / str(steps) / LORA)

    shutil.copytree(RUN / "work", tmp_path / "work")
    stored = load_file(ADAPTER / LORA)
    torch.testing.assert_close(resume(2), stored, atol=0, rtol=0)
    assert all(0 < (each - stored[name]).abs().max() < 0.02 for name, each in resume(3).items())
