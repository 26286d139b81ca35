import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hoifast import Pipeline, Request, read_settings
from hoifast.cli import main
from hoifast.cli.repeat import loras_for
from hoifast.imaging.recipe import read_recipe
from hoifast.imaging.repeat import read_request
from tests.loading.helpers import save
from tests.loading.ldm import ldm_vae, ldm_weights
from tests.support.checkpoints import random_pipeline
from tests.support.recipes import GRAPH, node

QUICK = "--steps", 2, "--rounds", 0, "--seed", 5
A1111 = """a (red:1.2) horse <lora:ink:0.5> <lora:lost:1>
Negative prompt: blurry
Steps: 3, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 5, Seed: 7, Size: 96x64, \
Model hash: 6ce0161689, Model: v1-5-pruned-emaonly, Clip skip: 2, Hires upscale: 2, \
Lora hashes: "ink: 000000000000, lost: 0123456789ab", Version: v1.10.1"""


@pytest.fixture(autouse=True)
def loras(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for name in "styles/ink", "oil":
        save(Path(f"loras/{name}.safetensors"), {"lora_unet_conv_out.diff_b": torch.randn(4)}, {"a": "b"})


def generate(*arguments, code=0):
    result = CliRunner().invoke(
        main, ["generate", "--device", "cpu", "--engine", "torch", *map(str, arguments)]
    )
    assert result.exit_code == code, result.output
    return " ".join(result.stderr.split())


def same(first, second):
    return np.array_equal(Image.open(first), Image.open(second))


def with_text(**chunks):
    text = PngInfo()
    for name, value in chunks.items():
        text.add_text(name, value)
    Image.new("RGB", (8, 8)).save("theirs.png", pnginfo=text)
    return "theirs.png"


def test_a_tag_merges_the_lora_of_that_name_and_the_picture_repeats():
    generate(
        "a horse", "--model", "mini", "--lora", "loras/styles/ink.safetensors:0.5", *QUICK, "-o", "a.png"
    )
    said = generate("a horse<lora:ink:0.5>", "--model", "mini", "--lora-dir", "loras", *QUICK, "-o", "b.png")
    assert same("a.png", "b.png") and "LoRA" not in said

    assert "LoRA" not in generate("--from", "a.png", "--lora-dir", "loras", "-o", "c.png")
    assert same("a.png", "c.png")
    said = generate("--from", "a.png", "--lora", "loras/oil.safetensors", "-o", "d.png")
    assert "made with the LoRA ink.safetensors" in said and "has the LoRA oil.safetensors" in said
    assert not same("a.png", "d.png")

    generate("a dog", "--from", "a.png", "--steps", 3, "-n", 2, "-o", "more")
    requests = sorted(
        (read_settings(path).request for path in Path("more").iterdir()), key=lambda each: each.seed
    )
    assert [(each.prompt, each.steps, each.seed) for each in requests] == [("a dog", 3, 5), ("a dog", 3, 6)]


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        ("<lora:typo>", "no file named typo"),
        ("<lora:../loras/oil>", "no file named"),
        ("<lora:oil:1:0.5>", "one scale"),
        ("a <lora:oil>\nb <lora:ink>", "different LoRA tags"),
    ],
)
def test_tags_that_cannot_be_obeyed_are_refused(prompts, words):
    Path("prompts.txt").write_text(prompts)
    assert words in generate("--prompts", "prompts.txt", "--model", "mini", "--lora-dir", "loras", code=2)


def test_a_picture_of_a1111s_is_repeated_as_far_as_it_can_be():
    picture = with_text(parameters=A1111)
    assert "v1-5-pruned-emaonly: give its path" in generate("--from", picture, code=2)
    said = generate("--from", picture, "--model", "mini", "--lora-dir", "loras", "-o", "a.png")
    settings = read_settings("a.png")
    expected = {
        "steps": 3,
        "sampler": "dpm++2m-karras",
        "guidance_scale": 5,
        "seed": 7,
        "width": 96,
        "rounds": 0,
    }
    assert settings.request.model_dump(include={*expected, "negative_prompt"}) == expected | {
        "negative_prompt": "blurry"
    }
    assert (settings.origin.loras, settings.origin.clip_skip) == ((("ink.safetensors", 0.5),), 2)
    for difference in (
        "noise on the GPU",
        "not repeated: Hires upscale: 2.",
        "[6ce0161689]",
        "LoRA lost",
        "ink [000",
    ):
        assert difference in said


@pytest.mark.parametrize(
    ("fields", "sampler", "left"),
    [
        ("Sampler: Euler a, Schedule type: Automatic", "euler-a", None),
        ("Sampler: DPM++ 2M, Schedule type: Automatic", "dpm++2m-karras", None),
        ("Sampler: Euler, Schedule type: SGM Uniform", "euler-trailing", None),
        ("Sampler: Euler, Schedule type: Karras", "euler", "Schedule type: Karras"),
        ("Sampler: UniPC, Size: 9000x64, Seed: -1", "ddim", "Sampler: UniPC, Size: 9000x64, Seed: -1"),
    ],
)
def test_a1111s_settings_are_taken_or_listed(fields, sampler, left):
    request = read_request(with_text(parameters=f"a\nSteps: 3, RNG: CPU, {fields}"))
    assert request.resolved().sampler == sampler
    assert request.repeats.notes[1:] == ((f"These settings are not repeated: {left}.",) if left else ())


def test_a_picture_that_is_not_made_again_says_so():
    generate("a horse", "--model", "mini", *QUICK, "-o", "a.png")
    assert "a.png" not in generate("--from", "a.png", "-o", "b.png")
    with Pipeline.load("mini", device="cpu", engine="torch", dtype="bf16") as pipe:
        request, used = read_settings("a.png").request, torch.Generator()
        torch.rand(1, generator=used)
        pipe.generate(request).save("narrow.png")
        pipe.generate(request, generator=used).save("used.png")
    assert "narrow.png" not in generate("--from", "narrow.png", "-o", "c.png") and same("narrow.png", "c.png")
    assert "The result differs from used.png" in generate("--from", "used.png", "-o", "d.png")


def test_stored_loras_are_found_as_a1111_and_comfyui_find_them():
    save(
        Path("loras/v2.safetensors"), {"lora_unet_conv_out.diff_b": torch.ones(4)}, {"ss_output_name": "wax"}
    )
    graph = GRAPH | {"7": node("LoraLoader", lora_name="styles\\ink.safetensors", strength_model=0.5)}
    for chunks, typed, expected in [
        ({"parameters": "a <lora:OIL:0.8> <lora:wax> <lora:lost>\nSteps: 2"}, None, {"oil": 0.8, "v2": 1}),
        ({"parameters": "a <lora:oil:0.8>\nSteps: 2"}, "b <lora:oil:0> <lora:ink>", {"ink": 1}),
        ({"prompt": json.dumps(graph)}, None, {"ink": 0.5}),
        ({}, None, {}),
    ]:
        loras = loras_for(Path(with_text(**chunks)), typed, Request(""), [], "loras")
        assert {lora.path.stem: lora.scale for lora in loras} == expected
    assert "LoRA" not in generate("a <lora:wax>", "--model", "mini", "--lora-dir", "loras", *QUICK)


def test_a_servers_lora_set_is_named_and_left_out():
    stored = json.loads(Image.open(Path(__file__).parents[1] / "formats/settings-4.png").info["hoifast-0"])
    stored["request"]["lora_set"] = "ink"
    request = read_request(with_text(hoifast=json.dumps(stored)))
    assert request.lora_set is None and "LoRA set ink" in request.repeats.notes[0]


def test_a_picture_without_a_recipe_is_refused():
    assert "does not say how it was generated" in generate("--from", with_text(), code=2)


def test_prompts_that_were_stored_before_there_was_a_syntax_stay_plain():
    stored = json.loads(Image.open(next(Path(__file__).parents[1].glob("formats/*-1.png"))).info["hoifast"])
    stored["request"]["prompt"] = "a bat (animal)"
    assert read_settings(with_text(hoifast=json.dumps(stored))).request.prompt_syntax == "plain"


def test_the_settings_have_the_hashes_that_a1111_writes_and_name_another_model(tiny_folder):
    pipeline = random_pipeline(seed=2)
    model, vae = (
        save(Path("m.safetensors"), ldm_weights(pipeline, 1)),
        save(Path("v.safetensors"), ldm_vae(pipeline.vae)),
    )
    word = save(Path("word.safetensors"), {"emb_params": torch.ones(1, 16)})
    generate(
        *(
            "a (horse) word",
            "--prompt-syntax",
            "plain",
            "--model",
            model,
            "--model-config",
            tiny_folder,
            "--vae",
            vae,
        ),
        *("--embedding", word, "--lora", "loras/oil.safetensors:0.5", *QUICK, "-o", "a.png"),
    )
    recipe = read_recipe("a.png")
    digests = [hashlib.sha256(each.read_bytes()).hexdigest() for each in (model, vae, word)]
    tensors = hashlib.sha256(Path("loras/oil.safetensors").read_bytes()[-16:]).hexdigest()  # four floats
    assert recipe.prompt == r"a \(horse\) word <lora:oil:0.5>"
    assert [recipe.fields[name] for name in ("Model hash", "VAE hash", "TI hashes", "Lora hashes")] == [
        digests[0][:10],
        digests[1][:10],
        f"word: {digests[2][:12]}",
        f"oil: {tensors[:12]}",
    ]

    request = read_settings("a.png").request
    options = {
        "model_config": tiny_folder,
        "vae": vae,
        "embeddings": [word],
        "loras": ["loras/oil.safetensors:0.5"],
    }
    with Pipeline.load(model.rename("renamed.safetensors"), device="cpu", **options) as renamed:
        assert not renamed.generate(request).warnings
    with Pipeline.load(tiny_folder, device="cpu") as other:
        said = " ".join(other.generate(request).warnings)
    assert all(
        each in said for each in ("model m.safetensors", "VAE v.safetensors", "LoRA oil", "embedding word")
    )
