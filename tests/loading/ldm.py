"""Writes a diffusers pipeline in the original single-file key layout."""

import torch

from tests.loading.helpers import renamed


def ldm_weights(pipeline, version):
    text = renamed(pipeline.text_encoder.state_dict(), (r"^text_model\.", ""))
    parts = {
        "model.diffusion_model.": _unet(pipeline.unet),
        "first_stage_model.": _vae(pipeline.vae),
        "cond_stage_model.": _clip(text) if version == 1 else _open_clip(text),
        "": {"alphas_cumprod": torch.ones(1000), "model_ema.decay": torch.tensor(0.9999)},
    }
    return {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}


def _unet(unet):
    period = unet.config.layers_per_block + 1
    slot = {"resnets": 0, "attentions": 1}

    def upsampler(match):
        block = int(match[1])
        return f"output_blocks.{period * (block + 1) - 1}.{1 + hasattr(unet.up_blocks[block], 'attentions')}"

    inner = {
        "norm1": "in_layers.0",
        "conv1": "in_layers.2",
        "time_emb_proj": "emb_layers.1",
        "norm2": "out_layers.0",
        "conv2": "out_layers.3",
        "conv_shortcut": "skip_connection",
    }
    return renamed(
        unet.state_dict(),
        (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + inner[m[2]]),
        (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
        (
            r"^down_blocks\.(\d)\.downsamplers\.0\.conv",
            lambda m: f"input_blocks.{period * (int(m[1]) + 1)}.0.op",
        ),
        (
            r"^down_blocks\.(\d)\.(\w+)\.(\d)",
            lambda m: f"input_blocks.{period * int(m[1]) + int(m[3]) + 1}.{slot[m[2]]}",
        ),
        (r"^mid_block\.(\w+)\.(\d)", lambda m: f"middle_block.{2 * int(m[2]) + slot[m[1]]}"),
        (r"^up_blocks\.(\d)\.upsamplers\.0", upsampler),
        (
            r"^up_blocks\.(\d)\.(\w+)\.(\d)",
            lambda m: f"output_blocks.{period * int(m[1]) + int(m[3])}.{slot[m[2]]}",
        ),
    )


def _vae(vae):
    last = len(vae.config.block_out_channels) - 1
    weights = renamed(
        vae.state_dict(),
        ("down_blocks", "down"),
        (r"up_blocks\.(\d)", lambda m: f"up.{last - int(m[1])}"),
        (r"samplers\.0", "sample"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_([qkv])", r"\1"),
    )
    return {key: w[..., None, None] if w.ndim == 2 else w for key, w in weights.items()}  # 1×1 convolutions


def _clip(text):
    text = text | {"embeddings.position_ids": torch.arange(77)[None]}
    return renamed(text, ("^", "transformer.text_model."))


def _open_clip(text):
    text = dict(text)
    for key in [key for key in text if "q_proj" in key]:
        qkv = [text.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        text[key.replace("q_proj.", "in_proj_")] = torch.cat(qkv)
    # The file has one more layer than Stable Diffusion uses, and CLIP's head.
    layers = sum(key.endswith("in_proj_weight") for key in text)
    first = {key: tensor for key, tensor in text.items() if ".layers.0." in key}
    text |= renamed(first, (r"layers\.0", f"layers.{layers}"))
    text |= {
        "text_projection": torch.eye(len(text["final_layer_norm.bias"])),
        "logit_scale": torch.tensor(4.6),
    }
    return renamed(
        text,
        (r"embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"embeddings\.", ""),
        ("final_layer_norm", "ln_final"),
        (r"encoder\.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("^", "model."),
    )
