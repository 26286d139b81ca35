"""Tiny random pipelines of the families that have a transformer in place of a U-Net."""

import diffusers
import torch
from transformers import CLIPTextModel, CLIPTextModelWithProjection, T5Config, T5EncoderModel

from tests.engines.toys import SMALL_VAE
from tests.support.checkpoints import TINY, clip, letter_tokenizer, perturbed, text_config


def _finished(kind, vae, **parts):
    vae = diffusers.AutoencoderKL(**vae, shift_factor=0.1)
    pipeline = kind(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), vae=vae, **parts)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            perturbed(part)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def random_flux(guidance_embeds=True, **sizes):
    """Its own size is 256×256: FLUX's pipelines take 128 latent pixels for granted."""
    torch.manual_seed(0)
    tokenizer = letter_tokenizer()
    sizes = {
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": 8,
        "num_attention_heads": 2,
    } | sizes
    widths = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    return _finished(
        diffusers.FluxPipeline,
        SMALL_VAE,
        text_encoder=CLIPTextModel(text_config(TINY["text"], tokenizer)),
        tokenizer=tokenizer,
        text_encoder_2=T5EncoderModel(
            T5Config(vocab_size=700, d_model=16, d_ff=16, num_layers=1, num_heads=1)
        ),
        tokenizer_2=tokenizer,
        transformer=diffusers.FluxTransformer2DModel(
            **sizes, **widths, axes_dims_rope=[2, 2, 4], guidance_embeds=guidance_embeds
        ),
    )


def random_sd3():
    torch.manual_seed(0)
    tokenizer = letter_tokenizer()
    text = text_config(clip(16, 2, 2) | {"projection_dim": 8}, tokenizer)
    sizes = {"sample_size": 8, "num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    widths = {"joint_attention_dim": 32, "caption_projection_dim": 16, "pooled_projection_dim": 16}
    return _finished(
        diffusers.StableDiffusion3Pipeline,
        TINY["vae"] | {"latent_channels": 16},
        text_encoder=CLIPTextModelWithProjection(text),
        tokenizer=tokenizer,
        text_encoder_2=CLIPTextModelWithProjection(text),
        tokenizer_2=tokenizer,
        text_encoder_3=None,
        tokenizer_3=None,
        transformer=diffusers.SD3Transformer2DModel(**sizes, **widths, in_channels=16, out_channels=16),
    )
