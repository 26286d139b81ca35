"""Random-weight checkpoints with Stable Diffusion's architecture, small and full-size."""

import string
from pathlib import Path

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    PNDMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPConfig,
    CLIPImageProcessor,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
)

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the outside data folder is missing")

SCHEDULER = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
}
VAE_BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}


def clip(width, layers, heads):
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


TINY = {
    "unet": {
        "sample_size": 8,
        "block_out_channels": [16, 32, 32],
        "down_block_types": ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"],
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": 16,
    },
    "vae": {**VAE_BLOCKS, "sample_size": 64, "block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4},
    "text": clip(16, 1, 2),
    "vision": {**clip(16, 1, 2), "image_size": 224, "patch_size": 56},
}
SD15 = {
    "unet": {"sample_size": 64, "cross_attention_dim": 768},  # the rest are diffusers' defaults
    "vae": {
        **VAE_BLOCKS,
        "sample_size": 512,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
    },
    "text": clip(768, 12, 12),
    "vision": {**clip(1024, 24, 16), "image_size": 224, "patch_size": 14},
}
SD2_INPAINT = SD15 | {
    "unet": {
        "sample_size": 64,
        "in_channels": 9,
        "cross_attention_dim": 1024,
        "attention_head_dim": [5, 10, 20, 20],
        "use_linear_projection": True,
    },
    "text": clip(1024, 23, 16) | {"hidden_act": "gelu"},
}
SDXL = {
    "unet": {
        "sample_size": 128,
        "block_out_channels": [320, 640, 1280],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "transformer_layers_per_block": [1, 2, 10],
        "attention_head_dim": [5, 10, 20],
        "use_linear_projection": True,
        "cross_attention_dim": 2048,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    "vae": SD15["vae"] | {"sample_size": 1024, "scaling_factor": 0.13025},
    "text": clip(768, 12, 12),
    "text_2": clip(1280, 32, 20) | {"hidden_act": "gelu", "projection_dim": 1280},
}
TINY_XL = {
    "unet": SDXL["unet"]
    | {
        "sample_size": 8,
        "block_out_channels": [16, 32, 32],
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "transformer_layers_per_block": [1, 1, 2],
        "attention_head_dim": [1, 2, 2],
        "cross_attention_dim": 40,
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 36,
    },
    "vae": TINY["vae"] | {"scaling_factor": 0.13025},
    "text": clip(16, 2, 2),
    "text_2": clip(24, 2, 2) | {"hidden_act": "gelu", "projection_dim": 12},
}


def perturbed(module, seed=0):
    """Moves norm weights, biases and zeroed layers off their initial values, which would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return module.eval().requires_grad_(False)


def quickly_random(kind, config, dtype=torch.float32):
    """A full-size diffusers network in a second: its weights are windows on one pool of random numbers."""
    with torch.device("meta"):
        module = kind.from_config(config)
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(2 * max(p.numel() for p in module.parameters()), generator=generator)
    weights = {}
    for name, parameter in module.named_parameters():
        start = int(torch.randint(len(pool) // 2, (), generator=generator))
        window = pool[start : start + parameter.numel()].view(parameter.shape)
        if parameter.ndim > 1:
            weight = window * (3 * parameter[0].numel()) ** -0.5  # the variance of torch's default
        else:
            weight = 0.1 * window + name.endswith("weight")
        weights[name] = weight.to(dtype)
    module.load_state_dict(weights, assign=True)
    return module.eval().requires_grad_(False)


def letter_tokenizer():
    """CLIP's tokenizer with a vocabulary of single bytes and a few merges."""
    symbols = sorted(ByteLevel.alphabet())
    merges = [(a, b) for a in "aeiou" for b in string.ascii_lowercase]
    tokens = [*symbols, *(s + "</w>" for s in symbols), *(a + b for a, b in merges)]
    vocab = {token: i for i, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77)


def text_config(sizes, tokenizer):
    return CLIPTextConfig(**sizes, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id)


def random_pipeline(config=TINY, *, seed=0, safety=None, unet=None, scheduler=None):
    """A diffusers pipeline. `safety` is None for no checker, else "passes" or "flags" (every image)."""
    torch.manual_seed(seed)
    tokenizer = letter_tokenizer()
    text = text_config(config["text"], tokenizer)
    parts = {
        "unet": perturbed(UNet2DConditionModel(**config["unet"] | (unet or {}))),
        "vae": perturbed(AutoencoderKL(**config["vae"])),
        "text_encoder": perturbed(CLIPTextModel(text)),
    }
    checker = None
    if safety:
        checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=config["vision"])).eval()
        checker.concept_embeds_weights.data.fill_({"passes": 2.0, "flags": -2.0}[safety])
    pipeline = StableDiffusionPipeline(
        **parts,
        tokenizer=tokenizer,
        scheduler=PNDMScheduler(**SCHEDULER | (scheduler or {})),
        safety_checker=checker,
        feature_extractor=CLIPImageProcessor() if safety else None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def random_xl_pipeline(config=TINY_XL, *, seed=0, unet=None, scheduler=None):
    """A diffusers SDXL pipeline. As in the real one, the second tokenizer pads with "!"."""
    torch.manual_seed(seed)
    tokenizer, tokenizer_2 = letter_tokenizer(), letter_tokenizer()
    tokenizer_2.pad_token = "!"
    schedule = SCHEDULER | {"timestep_spacing": "leading"} | (scheduler or {})
    pipeline = StableDiffusionXLPipeline(
        unet=perturbed(UNet2DConditionModel(**config["unet"] | (unet or {}))),
        vae=perturbed(AutoencoderKL(**config["vae"])),
        text_encoder=perturbed(CLIPTextModel(text_config(config["text"], tokenizer))),
        text_encoder_2=perturbed(CLIPTextModelWithProjection(text_config(config["text_2"], tokenizer))),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer_2,
        scheduler=EulerDiscreteScheduler.from_config(schedule),
        add_watermarker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
