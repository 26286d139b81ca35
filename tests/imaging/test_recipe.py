"""Recipes in the forms in which A1111, ComfyUI and other programs store them."""

import io
import json
import random

import pytest
from PIL import ExifTags, Image

from hoifast.imaging.reading import read_photo
from hoifast.imaging.recipe import Recipe, parse_a1111, read_recipe
from hoifast.imaging.repeat import first_request
from tests.support.recipes import A1111, GRAPH, as_png, node


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a1111_recipes_are_read_from_text_chunks_and_exif(kind):
    image, exif = Image.new("RGB", (8, 8)), Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + A1111.encode("utf-16-be")
    image.save(file := io.BytesIO(), kind, exif=exif)
    source = as_png(image, parameters=A1111) if kind == "PNG" else file
    fields = {"Steps": "20", "Sampler": "Euler a", "Seed": "7", "Lora hashes": 'ink: 0a1b, "x": 2c'}
    expected = Recipe(
        "a person riding a (horse:1.3),\n馬 <lora:ink:0.8>",
        "blurry,\nextra arms",
        fields | {"Size": "512x768"},
    )
    assert read_recipe(source) == read_recipe(read_photo(source)) == expected


def test_either_a1111_prompt_may_be_missing():
    assert parse_a1111("Negative prompt: blurry\nSteps: 2") == Recipe("", "blurry", {"Steps": "2"})
    assert parse_a1111("a horse\r\nSteps: 2") == Recipe("a horse", "", {"Steps": "2"})


def recipe_of(**chunks):
    texts = {name: each if isinstance(each, str) else json.dumps(each) for name, each in chunks.items()}
    return read_recipe(as_png(Image.new("RGB", (8, 8)), **texts))


def prompts_of(**chunks):
    return (recipe := recipe_of(**chunks)) and (recipe.prompt, recipe.negative_prompt)


def test_comfyui_prompts_are_those_of_the_sampler_that_made_the_scene():
    image, exif = Image.new("RGB", (8, 8)), Image.Exif()
    exif[ExifTags.Base.Make] = f"Prompt: {json.dumps(GRAPH)}"
    image.save(webp := io.BytesIO(), "WEBP", exif=exif)
    assert read_recipe(webp) == recipe_of(prompt=GRAPH)
    assert prompts_of(prompt=GRAPH, parameters="unknown\nSteps: 2") == (PROMPT, "blurry")
    assert prompts_of(prompt=GRAPH | {"2": node("VAEEncode")}) == ("sharp details", "")


PROMPT = "a person riding a horse"
CAT = {
    "20": node("CLIPTextEncode", text="a cat"),
    "21": node("KSampler", positive=["20", 0], negative=["5", 0], latent_image=["7", 0]),
}


@pytest.mark.parametrize(
    ("changes", "prompt"),
    [
        ({"4": node("ImpactWildcardEncode", wildcard_text="a __who__", populated_text=PROMPT)}, PROMPT),
        ({"6": node("DF_Text_Box", Text=PROMPT)}, PROMPT),
        ({"6": node("ShowText|pysssss", text=PROMPT, text_0="the run before")}, PROMPT),
        (
            {
                "6": node("ComfySwitchNode", switch=["10", 0], on_true="a cat", on_false=PROMPT),
                "10": node("PrimitiveBoolean", value=False),
            },
            PROMPT,
        ),
        (
            {
                "6": node("StringConcatenate", string_b=["10", 0], string_a="a person", delimiter=" "),
                "10": node("ImpactWildcardProcessor", wildcard_text="__x__", populated_text="riding a horse"),
            },
            PROMPT,
        ),
        (
            {
                "2": node("SamplerCustomAdvanced", guider=["10", 0], latent_image=["7", 0]),
                "10": node("DualCFGGuider", cond1=["4", 0], cond2=["8", 0], negative=["5", 0]),
            },
            PROMPT,
        ),
        (
            CAT | {"22": node("SaveImage", images=["1", 0]), "23": node("PreviewImage", images=["21", 0])},
            PROMPT,
        ),
        (CAT | {"22": node("SaveImage", images=["1", 0]), "23": node("SaveImage", images=["21", 0])}, None),
        ({"6": node("TextGenerate", prompt="Write a prompt", max_length=512)}, None),
        ({"6": node("StringReplace", string=PROMPT, find="horse", replace="cat")}, None),
        (
            {
                "4": node(
                    "CR Conditioning Input Switch", Input=1, conditioning_1=["8", 0], conditioning_2=["5", 0]
                )
            },
            None,
        ),
        (
            {
                str(k): node("StringConcatenate", string_a=[str(k + 1), 0], string_b=[str(k + 1), 0])
                for k in range(10, 90)
            }
            | {"6": node("PreviewAny", source=["10", 0]), "90": node("PrimitiveString", value="a")},
            None,
        ),
    ],
)
def test_a_graphs_prompt_is_followed_or_left_unread(changes, prompt):
    assert prompts_of(prompt=GRAPH | changes) == (prompt and (prompt, "blurry"))


def test_a_prompt_that_is_wired_to_both_sides_is_no_negative_one():
    sampler = node("KSampler", positive=["4", 0], negative=["4", 0], latent_image=["7", 0])
    assert prompts_of(prompt=GRAPH | {"2": sampler}) == (PROMPT, "")


def test_a_graph_gives_its_models_and_leaves_out_the_prompts_of_areas():
    recipe = recipe_of(
        prompt=GRAPH
        | {
            "2": node("KSampler", positive=["11", 0], negative=["5", 0], model=["13", 0], cfg=4.5),
            "5": node("CLIPTextEncode", text="blurry", clip=["15", 0]),
            "10": node("ConditioningSetArea", conditioning=["8", 0], x=0, width=64),
            "11": node("ConditioningCombine", conditioning_1=["10", 0], conditioning_2=["4", 0]),
            "12": node("CheckpointLoaderSimple", ckpt_name="sd15\\toon.safetensors"),
            "13": node("LoraLoader", model=["14", 0], lora_name="styles/ink.safetensors", strength_model=0.5),
            "14": node(
                "Power Lora Loader (rgthree)",
                model=["12", 0],
                lora_1={"on": True, "lora": "oil.safetensors", "strength": 1},
                lora_2={"on": False, "lora": "off.safetensors", "strength": 1},
            ),
            "15": node("CLIPSetLastLayer", stop_at_clip_layer=-2),
            "16": node("LoraLoader", lora_name="unwired.safetensors"),
        }
    )
    assert (recipe.prompt, recipe.has_areas, recipe.fields["CFG scale"]) == (PROMPT, True, "4.5")
    origin = recipe.origin
    assert (origin.model, origin.clip_skip) == ("toon.safetensors", 2)
    assert origin.loras == (("styles/ink", 0.5), ("oil", 1))


NOVELAI = {"prompt": PROMPT, "uc": "blurry", "scale": 5}
OTHERS = {
    "InvokeAI": {
        "invokeai_metadata": {"positive_prompt": PROMPT, "negative_prompt": "blurry", "cfg_scale": 5},
    },
    "Fooocus": {"parameters": {"prompt": PROMPT, "negative_prompt": "blurry", "guidance_scale": 5}},
    "SwarmUI": {
        "parameters": {"sui_image_params": {"prompt": PROMPT, "negativeprompt": "blurry", "cfgscale": 5}}
    },
    "NovelAI": {"Software": "NovelAI", "Comment": NOVELAI},
    "NovelAI's WebP": {"parameters": {"Comment": json.dumps(NOVELAI)}},
    "Civitai": {"parameters": {"extra": {}, "extraMetadata": json.dumps(NOVELAI)}},
    "Easy Diffusion": {"prompt": PROMPT, "negative_prompt": "blurry", "guidance_scale": "5"},
}


@pytest.mark.parametrize("program", OTHERS)
def test_other_programs_settings_are_read(program):
    assert recipe_of(**OTHERS[program]) == Recipe(PROMPT, "blurry", {"CFG scale": "5"}, is_a1111=False)


def test_no_stored_value_makes_reading_fail():
    odd = [
        None,
        -1,
        1e999,
        10**400,
        "9" * 5000,
        "",
        "\ud83d",
        "a" * 20_000,
        [],
        ["2", 0],
        ["x"],
        {},
        {"on": 1},
        True,
    ]

    def damaged(value, rng):
        if rng.random() < 0.06:
            return rng.choice(odd)
        return {key: damaged(each, rng) for key, each in value.items()} if isinstance(value, dict) else value

    flat = NOVELAI | {
        "steps": 9,
        "seed": 1,
        "clip_skip": 2,
        "model": {"name": "x"},
        "v4_prompt": {"caption": {}},
    }
    lora = {"7": node("LoraLoader", lora_name="ink", strength_model=1), "2": GRAPH["2"] | {}}
    lora["2"]["inputs"] = GRAPH["2"]["inputs"] | {"model": ["7", 0]}
    for seed in range(400):
        rng = random.Random(seed)
        names = "Steps", "CFG scale", "Seed", "Size", "Clip skip", "Model", "Lora hashes"
        line = ", ".join(f"{name}: {json.dumps(rng.choice(odd))}" for name in rng.sample(names, 3))
        text = rng.choice(
            [json.dumps(damaged(each, rng)) for each in (GRAPH | lora, flat)] + [f"a\nSteps: 1, {line}"]
        )
        photo = read_photo(as_png(Image.new("RGB", (1, 1)), parameters=text))
        if request := first_request(photo, read_recipe(photo)):
            json.dumps(
                [request.repeats.notes, request.repeats.origin.model_dump()],
                ensure_ascii=False,
                allow_nan=False,
            ).encode()


@pytest.mark.parametrize(
    "text",
    ["", "a horse", "[1]", '{"1": 2}', "[" * 100_000, json.dumps({"1": node("KSampler", positive=["1", 0])})],
    ids=lambda text: text[:9],
)
def test_other_text_is_no_recipe(text):
    assert read_recipe(as_png(Image.new("RGB", (8, 8)), prompt=text, parameters=text)) is None
