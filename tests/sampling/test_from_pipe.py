"""`Pipeline.from_pipe` gives the diffusers pipeline's own image, and leaves that pipeline as it was."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import SlicedAttnProcessor

from hoifast import InputError, Pipeline
from tests.engines.test_live import add_lora
from tests.methods.test_pibg import MAPS, OPTIONS, SIZE, STEPS, assert_same_guidance
from tests.support import plain
from tests.support.checkpoints import random_pipeline, random_xl_pipeline
from tests.support.compare import pixel_gap, random
from tests.support.pipelines import PROMPT
from tests.support.scenes import FixedDetector

FAMILIES = {"sd15": random_pipeline, "sdxl": random_xl_pipeline}


def adopted(stock, **options):
    return Pipeline.from_pipe(stock, detector=FixedDetector(), **options)


def assert_own_images(stock, pipe, prompt=f"({PROMPT}:1.3)", **options):
    """Twice from one generator, which therefore has to advance as it does in diffusers."""
    ours, theirs = (torch.Generator().manual_seed(3) for _ in range(2))
    for _ in range(2):
        result = pipe.generate(prompt or "", generator=ours, steps=4, rounds=0, **options)
        expected = stock(prompt, generator=theirs, num_inference_steps=4, **options)
        assert pixel_gap(result.image, expected.images[0]) <= 1
    return result


def fused_lora(stock):
    add_lora(stock.unet)
    stock.unet.fuse_lora()


def tiny_autoencoder(stock):
    widths = dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (8,) * 4)
    stock.vae = diffusers.AutoencoderTiny(**widths).eval()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda stock: None, None),
        (fused_lora, None),
        (lambda stock: add_lora(stock.unet), "U-Net has an unfused LoRA"),
        (lambda stock: stock.enable_freeu(0.9, 0.2, 1.2, 1.4), "U-Net has FreeU"),
        (lambda stock: stock.unet.set_attn_processor(SlicedAttnProcessor(1)), "SlicedAttnProcessor"),
        (tiny_autoencoder, "VAE has the class AutoencoderTiny"),
    ],
    ids=["plain", "fused", "unfused", "freeu", "processor", "taesd"],
)
def test_the_image_is_the_pipelines_own_and_the_pipeline_is_unchanged(family, change, named):
    change(stock := FAMILIES[family]())
    networks = torch.nn.ModuleList([stock.unet, stock.vae, stock.text_encoder])
    before, scheduler = copy.deepcopy(networks.state_dict()), dict(vars(stock.scheduler))
    with adopted(stock) as pipe:
        pipe.generate(PROMPT, steps=3, rounds=2, candidates=1)
        assert vars(stock.scheduler).keys() == scheduler.keys()
        assert all(value is scheduler[name] for name, value in vars(stock.scheduler).items())
        notes = [note for note in assert_own_images(stock, pipe).warnings if "runs as it is" in note]
    assert [named in note for note in notes] == ([True] if named else [])
    torch.testing.assert_close(networks.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["UniPCMultistepScheduler", "HeunDiscreteScheduler", "EulerAncestralDiscreteScheduler"]
)
def test_any_scheduler_gives_its_own_image(name):
    stock = random_pipeline()
    stock.scheduler = getattr(diffusers, name).from_config(stock.scheduler.config)
    assert assert_own_images(stock, adopted(stock)).request.sampler == "pipeline"


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_pibg_on_its_own_scheduler_and_modules_is_the_plain_implementations(decoded, prediction):
    stock = random_pipeline(scheduler={"prediction_type": prediction})
    stock.scheduler = plain.SCHEDULERS["ddpm"](stock.scheduler.config)
    stock.enable_freeu(0.9, 0.2, 1.2, 1.4)
    adopted(stock).generate(PROMPT, rounds=1, **OPTIONS)
    assert_same_guidance(*decoded, plain.sample(stock, PROMPT, 3, SIZE, STEPS, "ddpm", MAPS)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_take_the_prompts_place(family):
    stock = FAMILIES[family]()
    shapes = {"prompt_embeds": (1, 154, stock.unet.config.cross_attention_dim)}
    shapes |= {"pooled_prompt_embeds": (1, 12)} if family == "sdxl" else {}
    embeds = {
        prefix + name: random(*shape, seed=len(prefix), device="cpu")
        for name, shape in shapes.items()
        for prefix in ("", "negative_")
    }
    result = assert_own_images(stock, adopted(stock), None, **embeds)
    assert any("Stored settings do not hold" in note for note in result.warnings)


@pytest.mark.parametrize("tiling", [False, True])
def test_an_fp16_pipeline_gives_its_own_image_to_rounding(tiling):
    stock = random_xl_pipeline().to(torch.float16)
    stock.vae.use_tiling = tiling
    result = adopted(stock).generate(PROMPT, generator=torch.Generator().manual_seed(3), steps=3, rounds=0)
    assert stock.vae.dtype == torch.float16
    (expected,) = stock(PROMPT, generator=torch.Generator().manual_seed(3), num_inference_steps=3).images
    assert pixel_gap(result.image, expected) <= 4


def test_its_safety_checker_is_used():
    assert adopted(random_pipeline(safety="flags")).generate(PROMPT, steps=1).flagged
    assert not adopted(random_pipeline(safety="passes")).generate(PROMPT, steps=1, rounds=0).flagged


def test_an_offloading_pipeline_is_sampled_by_diffusers():
    stock = random_xl_pipeline()
    stock.enable_model_cpu_offload(device="cpu")
    result = assert_own_images(stock, adopted(stock))
    assert (result.engine, "offloads" in result.warnings[0]) == ("diffusers", True)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"method": "sag"}, "method"),
        ({"prompt_embeds": torch.zeros(77, 39), "pooled_prompt_embeds": torch.zeros(12)}, "prompt_embeds"),
        ({"prompt_embeds": torch.zeros(2, 77, 40)}, "prompt_embeds"),
        ({"prompt_embeds": torch.zeros(1, 77, 40)}, "pooled_prompt_embeds"),
        ({"generator": [torch.Generator()]}, "generator"),
        ({"generator": torch.Generator()}, "generator"),
    ],
)
def test_bad_input_is_refused_by_name(options, field):
    stock = random_xl_pipeline()
    stock.enable_freeu(0.9, 0.2, 1.2, 1.4)
    with pytest.raises(InputError) as refusal:
        adopted(stock).submit_many(["a", "b"], **options)
    assert refusal.value.field == field


def test_an_engine_that_was_named_cannot_be_dropped_in_silence():
    add_lora((stock := random_pipeline()).unet)
    with pytest.raises(InputError, match=r"onnx.*unfused LoRA"):
        adopted(stock, engine="onnx")


@pytest.mark.parametrize("part", ["text_encoder", "tokenizer", "vae", "unet", "scheduler"])
def test_a_missing_part_is_named(part):
    setattr(stock := random_pipeline(), part, None)
    with pytest.raises(InputError, match=f"has no {part}:"):
        Pipeline.from_pipe(stock).generate("a person", steps=1, rounds=0)
