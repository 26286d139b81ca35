import json
import subprocess
import sys

import pytest
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file

from hoifast import Pipeline
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.source import locate
from tests.loading.helpers import (
    NETWORKS,
    TEXT,
    UNET,
    VAE,
    assert_same_networks,
    edit_json,
    edit_weights,
    refused,
    renamed,
    save,
)


def test_a_folder_loads_as_it_was_saved_without_drawing_a_random_number(folder, original):
    state = torch.get_rng_state()
    checkpoint = load_checkpoint(locate(folder))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_networks(checkpoint, original)
    assert checkpoint.scheduler_config == json.loads((folder / "scheduler/scheduler_config.json").read_text())
    for network in (getattr(checkpoint, name) for name in NETWORKS):
        assert not any(module.training for module in network.modules())
        assert not any(t.requires_grad or t.is_meta for t in [*network.parameters(), *network.buffers()])

    latent, context = torch.randn(1, 4, 8, 8), torch.randn(1, 77, 16)
    torch.testing.assert_close(
        checkpoint.unet(latent, 9, context).sample, original.unet(latent, 9, context).sample
    )
    torch.testing.assert_close(checkpoint.vae.decode(latent).sample, original.vae.decode(latent).sample)


def test_fp16_variants_load_in_fp32(folder, original):
    for path in (folder / UNET, folder / VAE, folder / TEXT):
        edit_weights(path, lambda weights: {key: tensor.half() for key, tensor in weights.items()})
        path.rename(path.with_suffix(".fp16.safetensors"))
    assert_same_networks(load_checkpoint(locate(folder)), original, atol=1e-3)


def test_shards_load_and_none_may_be_missing(folder, original):
    (folder / UNET).unlink()
    original.unet.save_pretrained(folder / "unet", max_shard_size="400KB")
    source = locate(folder)
    assert len(source.unet.weights) > 1
    assert_same_networks(load_checkpoint(source), original)
    source.unet.weights[1].unlink()
    with refused("00002-of"):
        locate(folder)


def test_the_key_names_of_the_published_checkpoints_load(folder, original):
    old = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), (r"to_out\.0", "proj_attn")]
    edit_weights(folder / VAE, lambda weights: renamed(weights, *old))
    text = load_file(folder / TEXT) | {"embeddings.position_ids": torch.arange(77)[None]}
    save(folder / TEXT, renamed(text, (r"^(text_model\.)?", "text_model.")))
    assert_same_networks(load_checkpoint(locate(folder)), original)


@pytest.mark.parametrize("file", [UNET, VAE, TEXT])
def test_a_missing_weight_is_an_error(folder, file):
    weights = load_file(folder / file)
    key, _ = weights.popitem()
    save(folder / file, weights)
    with refused(file, "lacks", key.removeprefix("text_model.")):
        load_checkpoint(locate(folder))


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("unet/config.json", {"cross_attention_dim": 32}, "shape"),
        ("unet/config.json", {"mid_block_type": None}, "unexpected weight mid_block"),
        ("vae/config.json", {"block_out_channels": "wide"}, "vae/config.json"),
        ("tokenizer/tokenizer.json", {"model": 3}, "no CLIP tokenizer"),
    ],
)
def test_configs_that_do_not_fit_are_errors(folder, file, changes, words):
    edit_json(folder / file, **changes)
    with refused(words):
        load_checkpoint(locate(folder))


def test_old_configs_are_corrected_as_by_diffusers(folder):
    edit_json(folder / "unet/config.json", sample_size=32, _diffusers_version="0.6.0")
    edit_json(folder / "scheduler/scheduler_config.json", steps_offset=0)
    with pytest.warns(FutureWarning):
        expected = StableDiffusionPipeline.from_pretrained(folder)
    checkpoint = load_checkpoint(locate(folder))
    assert checkpoint.unet.config.sample_size == expected.unet.config.sample_size == 64
    assert checkpoint.scheduler_config["steps_offset"] == expected.scheduler.config.steps_offset == 1


@pytest.mark.parametrize(("stated", "size"), [([8, 12], (96, 64)), (None, (64, 64))])
def test_a_sample_size_may_be_a_pair_or_missing(folder, stated, size):
    edit_json(folder / "unet/config.json", sample_size=stated)
    with Pipeline.load(folder, device="cpu", safety_checker=False) as pipeline:
        assert pipeline.generate("a horse", steps=1, rounds=0).image.size == size


def test_loading_prints_nothing_and_runs_no_code_that_the_model_names(folder):
    for place in (folder, folder / "unet", folder / "tokenizer"):
        (place / "custom.py").write_text("print('imported')")
    edit_json(folder / "model_index.json", unet=["custom", "UNet2DConditionModel"], extra=["custom", "Part"])
    edit_json(folder / "unet/config.json", unknown_setting=1, auto_map={"AutoModel": "custom.Model"})
    edit_json(folder / "tokenizer/tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    edit_json(folder / "text_encoder/config.json", attn_implementation="someone/kernel")
    script = """
import torch
from hoifast.loading import checkpoint, safety, source, text
found = source.locate(".")
loaded = checkpoint.load_checkpoint(found)
text.TextEncoder(loaded).encode(["long " * 99])
safety.load_safety_checker(found, "cpu", torch.float32)(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
