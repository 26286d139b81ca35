import shutil

import pytest
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from transformers import T5Config, T5EncoderModel

from hoifast.loading.pipeline_folder import load_pipeline
from hoifast.loading.source import Lora
from hoifast.loading.spec import ModelSpec
from tests.loading.conftest import COMMIT
from tests.loading.helpers import edit_json, edit_weights, refused, save

LAYER = "transformer_blocks.0.attn.to_q"


@pytest.fixture(scope="module")
def flux(original):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    widths = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=AutoencoderKL.from_config(original.vae.config),
        text_encoder=original.text_encoder,
        tokenizer=original.tokenizer,
        text_encoder_2=T5EncoderModel(
            T5Config(vocab_size=700, d_model=16, d_ff=16, num_layers=1, num_heads=1)
        ),
        tokenizer_2=original.tokenizer,
        transformer=FluxTransformer2DModel(**sizes, **widths, axes_dims_rope=[2, 2, 4]),
    )


@pytest.fixture
def saved(flux, tmp_path):
    flux.save_pretrained(tmp_path / "flux", max_shard_size="20KB")
    return tmp_path / "flux"


def test_a_hub_model_loads_as_it_was_saved_without_its_other_files(hub, flux, saved):
    (saved / "flux1.safetensors").write_bytes(b"the same weights in one file")
    hub.models["someone/flux"] = saved
    folder = ModelSpec.of(model="someone/flux").locate_pipeline()
    assert folder.name == COMMIT
    assert "flux1.safetensors" not in hub.downloads
    loaded = load_pipeline(folder, [], torch.float32)
    for name in "transformer", "vae", "text_encoder", "text_encoder_2":
        torch.testing.assert_close(loaded.components[name].state_dict(), flux.components[name].state_dict())


def test_a_lora_is_merged_whole_or_refused(flux, saved, tmp_path):
    down, up = torch.randn(2, 16), torch.randn(16, 2)
    tensors = {f"transformer.{LAYER}.lora_A.weight": down, f"transformer.{LAYER}.lora_B.weight": up}
    merged = load_pipeline(saved, [Lora(save(tmp_path / "a.safetensors", tensors), 0.5)], torch.float32)
    expected = flux.transformer.get_submodule(LAYER).weight + 0.5 * up @ down
    torch.testing.assert_close(merged.transformer.get_submodule(LAYER).weight, expected)
    for unfit in (
        tensors | {f"transformer.{LAYER}.dora_scale": up},
        {key.replace("transformer.", "unet."): each for key, each in tensors.items()},
    ):
        with refused("b.safetensors", "FluxPipeline"):
            load_pipeline(saved, [Lora(save(tmp_path / "b.safetensors", unfit))], torch.float32)


def test_what_cannot_be_run_is_refused(saved, folder, tmp_path):
    assert ModelSpec.of(model=folder).locate_pipeline() is None
    with refused("--clip-skip"):
        ModelSpec.of(model=saved, clip_skip=2).locate_pipeline()
    for index, (changes, words) in enumerate(
        [({"_class_name": "CogVideoXPipeline"}, "CogVideoX"), ({"vae": ["custom", "Mine"]}, "own code")]
    ):
        changed = shutil.copytree(saved, tmp_path / str(index))
        edit_json(changed / "model_index.json", **changes)
        with refused(words):
            ModelSpec.of(model=changed).locate_pipeline()
    shutil.rmtree(saved / "vae")
    shutil.copytree(folder / "vae", saved / "vae")
    edit_weights(
        saved / "vae/diffusion_pytorch_model.safetensors", lambda weights: dict([*weights.items()][1:])
    )
    with refused("lacks the weight"):
        load_pipeline(saved, [], torch.float32)
