import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline

from hoifast.loading.checkpoint import Checkpoint, load_checkpoint
from hoifast.loading.source import Lora, locate
from hoifast.loading.text import TextEncoder
from hoifast.request import InpaintRequest, Request
from tests.loading.helpers import edit_json, refused, save
from tests.support.checkpoints import SHARED, TINY, clip, needs_shared, random_pipeline

PROMPTS = [
    "",
    "  A photo of a PERSON,\nriding a horse!",
    "一个人骑着马 🐎 Straße e\u0301",
    "a <|endoftext|> b",
    "x " * 75,
    "x " * 76,
    "word " * 2000,
]


def encoder_of(folder, **options):
    return TextEncoder(load_checkpoint(locate(folder), **options))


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


@pytest.fixture(scope="module")
def encoder(original):
    return TextEncoder(Checkpoint.of(original))


@pytest.mark.parametrize("negative", ["", "blurry!"])
def test_sdxl_prompts_are_encoded_as_by_diffusers(xl_folder, negative):
    expected = StableDiffusionXLPipeline.from_pretrained(xl_folder).encode_prompt(
        "a horse!", negative_prompt=negative or None
    )
    unwanted, wanted = encoder_of(xl_folder).pair(Request("a horse!", negative_prompt=negative))
    actual = wanted.hidden, unwanted.hidden, wanted.pooled, unwanted.pooled
    torch.testing.assert_close(actual, tuple(each[0] for each in expected), atol=1e-6, rtol=0)


def test_clip_skip_counts_one_more_than_in_diffusers():
    pipeline = random_pipeline(TINY | {"text": clip(16, 3, 2)})
    vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder  # where diffusers seeks its norm
    for skip, theirs in (1, None), (2, 1), (3, 2):
        expected, _ = pipeline.encode_prompt("a horse", "cpu", 1, False, clip_skip=theirs)
        torch.testing.assert_close(
            TextEncoder(Checkpoint.of(pipeline), skip).embed("a horse").hidden, expected[0]
        )
    with refused("--clip-skip", "3 layers"):
        TextEncoder(Checkpoint.of(pipeline), 4)


def test_clip_skip_2_is_what_sdxl_does_anyway(xl):
    usual, skipped = (TextEncoder(Checkpoint.of(xl), skip).embed("a horse").hidden for skip in (None, 2))
    assert torch.equal(usual, skipped)


def test_a_weight_scales_its_tokens_and_the_mean_is_kept(encoder):
    plain, weighted = (encoder.embed(prompt).hidden for prompt in ("x y z", "x (y:1.5) z"))
    expected = plain.clone()
    expected[2] *= 1.5
    torch.testing.assert_close(weighted, expected * plain.mean() / expected.mean())
    assert torch.equal(encoder.embed("x (y:1.0) z <lora:a:0>").hidden, plain)
    assert torch.equal(encoder.embed("x (y:1.5) z", "plain").hidden, encoder.encode(["x (y:1.5) z"])[0])


@pytest.mark.parametrize(
    ("prompt", "chunks"),
    [
        ("x BREAK y", ["x", "y"]),
        ("x BREAK", ["x"]),
        ("x " * 75, ["x " * 75]),
        ("x " * 76, ["x " * 75, "x"]),
        ("x " * 60 + ", " + "y " * 20, ["x " * 60 + ",", "y " * 20]),  # a phrase near the end is kept whole
        ("x " * 40 + ", " + "y " * 40, ["x " * 40 + ", " + "y " * 34, "y " * 6]),
        ("w BREAK x BREAK y BREAK z", ["w", "x", "y"]),
    ],
)
def test_a_long_prompt_is_encoded_in_chunks(encoder, prompt, chunks):
    torch.testing.assert_close(encoder.embed(prompt).hidden, encoder.encode(chunks).flatten(0, 1))


def test_the_shorter_prompt_of_a_pair_predicts_as_it_would_alone(encoder, original):
    negative, positive = encoder.pair(Request("x BREAK y BREAK z", negative_prompt="blurry"))
    assert len(negative.hidden) == len(positive.hidden) == 231
    latent = torch.randn(1, 4, 8, 8)
    long, alone = (
        original.unet(latent, 9, each.hidden[None]).sample for each in (negative, encoder.embed("blurry"))
    )
    torch.testing.assert_close(long, alone)


@pytest.mark.parametrize(
    ("prompt", "negative", "places"),
    [("((x)) <lora:a> (z:1.2)", "", [2]), ("x BREAK y z <lora:z:1>", "", [79]), ("z", "x BREAK y", [1, 78])],
)
def test_the_object_is_found_among_the_tokens_of_the_pair(encoder, prompt, negative, places):
    request = InpaintRequest(prompt, negative_prompt=negative, object="z")
    chosen = encoder.object_tokens(request)
    assert chosen.nonzero().flatten().tolist() == places
    assert len(chosen) == len(encoder.pair(request)[1].hidden)


def test_what_a_prompt_asks_in_vain_is_noted(encoder):
    request = Request("[a:b:0.5] <lora:ink:0.7> <lora:off:0>", negative_prompt="w BREAK x BREAK y BREAK (z)")
    editing, lora, cut = encoder.notes(request)
    assert "[a:b:0.5]" in editing
    assert "ink at 0.7, but it is not loaded" in lora
    assert cut.endswith("cut: z)")
    assert not list(encoder.notes(Request("[a:b:0.5] <lora:ink>", prompt_syntax="plain")))


@pytest.mark.parametrize("bundled", [False, True])
def test_an_embedding_acts_as_in_diffusers(saved_original, tmp_path, bundled):
    vectors = torch.randn(3, 16)
    pipeline = StableDiffusionPipeline.from_pretrained(saved_original)
    pipeline.load_textual_inversion({"inkstyle": vectors})
    expected = pipeline.encode_prompt("a inkstyle horse", "cpu", 1, False)[0][0]
    if bundled:
        tensors = {
            "bundle_emb.InkStyle.string_to_param.*": vectors,
            "lora_unet_conv_in.diff_b": torch.ones(16),
        }
        ours = encoder_of(saved_original, loras=[Lora(save(tmp_path / "a.safetensors", tensors))])
    else:
        ours = encoder_of(
            saved_original, embeddings=[save(tmp_path / "InkStyle.safetensors", {"emb_params": vectors})]
        )
    torch.testing.assert_close(ours.embed("a INKSTYLE horse").hidden, expected)
    torch.testing.assert_close(
        TextEncoder(Checkpoint.of(pipeline)).embed("a inkstyle horse").hidden, expected
    )
    assert torch.equal(ours.encode(["inkstyles"]), encoder_of(saved_original).encode(["inkstyles"]))


def test_an_sdxl_embedding_reaches_both_encoders_and_no_other_family(xl_folder, saved_original, tmp_path):
    vectors = {"clip_l": torch.randn(2, 16), "clip_g": torch.randn(2, 24)}
    path = save(tmp_path / "ink.safetensors", vectors)
    pipeline = StableDiffusionXLPipeline.from_pretrained(xl_folder)
    for key, (tokenizer, model) in zip(vectors, Checkpoint.of(pipeline).clips, strict=True):
        pipeline.load_textual_inversion(vectors[key], "ink", tokenizer, model)
    hidden, _, pooled, _ = pipeline.encode_prompt("an ink horse")
    ours = encoder_of(xl_folder, embeddings=[path]).embed("an ink horse")
    torch.testing.assert_close((ours.hidden, ours.pooled), (hidden[0], pooled[0]))
    with refused("ink.safetensors", "family"):
        encoder_of(saved_original, embeddings=[path])
