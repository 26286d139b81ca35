import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import StableDiffusionPipeline

from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.source import locate
from hoifast.loading.text import TextEncoder
from tests.loading.helpers import edit_json
from tests.support.checkpoints import SHARED, needs_shared

PROMPTS = [
    "",
    "  A photo of a PERSON,\nriding a horse!",
    "一个人骑着马 🐎 Straße e\u0301",
    "a <|endoftext|> b",
    "x " * 75,
    "x " * 76,
    "word " * 2000,
]


def encoder_of(folder):
    checkpoint = load_checkpoint(locate(folder))
    return TextEncoder(checkpoint.tokenizer, checkpoint.text_encoder, "cpu", torch.float32)


def assert_encodes_as_diffusers(folder):
    expected, _ = StableDiffusionPipeline.from_pretrained(folder).encode_prompt(PROMPTS, "cpu", 1, False)
    torch.testing.assert_close(encoder_of(folder).encode(PROMPTS), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("masked", [False, True])
def test_prompts_are_encoded_as_by_diffusers(folder, masked):
    edit_json(folder / "text_encoder/config.json", use_attention_mask=masked)
    assert_encodes_as_diffusers(folder)


@needs_shared
@pytest.mark.parametrize(("model", "padding"), [("sd15", 49407), ("sd2-inpainting", 0)])
def test_the_published_tokenizers_pad_as_their_models_were_trained(folder, model, padding):
    shutil.rmtree(folder / "tokenizer")
    for name in ("sd15", model):  # the vocabulary is the same
        for file in (SHARED / "sd-configs" / name / "tokenizer").iterdir():
            (folder / "tokenizer").mkdir(exist_ok=True)
            shutil.copyfile(file, folder / "tokenizer" / file.name)
    assert_encodes_as_diffusers(folder)
    encoder = encoder_of(folder)
    assert encoder.tokenizer.pad_token_id == padding
    assert encoder.cut("horse " * 75 + "Red Saddle!") == "Red Saddle!"


@pytest.mark.parametrize("tail", ["", "Y", "Red  HAT, é.", "🐎 马", "\udcff b"])
def test_what_is_cut_is_given_as_it_was_written(saved_original, tail):
    encoder = encoder_of(saved_original)
    full = "É  " + "x " * 73  # 75 tokens
    assert encoder.cut(full + tail) == tail
    assert torch.equal(encoder.encode([full + tail]), encoder.encode([full]))
    assert encoder.cut(tail) == ""


def test_a_tokenizer_without_a_length_takes_the_models(folder):
    edit_json(folder / "tokenizer/tokenizer_config.json", model_max_length=None)
    assert encoder_of(folder).encode(["a"]).shape == (1, 77, 16)


def test_threads_share_an_encoder(saved_original):
    encoder = encoder_of(saved_original)

    def work(prompt):
        return encoder.encode([prompt]).tolist(), encoder.cut(prompt)

    alone = list(map(work, PROMPTS))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, PROMPTS * 4)) == alone * 4
