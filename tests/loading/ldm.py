"""Writes a diffusers pipeline in the original single-file key layout."""

import torch

from hoifast.loading.original_names import original_name
from tests.loading.helpers import renamed


def ldm_weights(pipeline, version):
    """`version` is 1, 2 or "xl"."""
    text = _text(pipeline.text_encoder)
    parts = {
        "model.diffusion_model.": _unet(pipeline.unet),
        "first_stage_model.": ldm_vae(pipeline.vae),
        "": {"alphas_cumprod": torch.ones(1000), "model_ema.decay": torch.tensor(0.9999)},
    }
    if version == "xl":
        parts["conditioner.embedders.0."] = _clip(text)
        parts["conditioner.embedders.1."] = _open_clip(_text(pipeline.text_encoder_2))
    else:
        parts["cond_stage_model."] = _clip(text) if version == 1 else _open_clip(text)
    return {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}


def _text(encoder):
    return renamed(encoder.state_dict(), (r"^text_model\.", ""))


def _unet(unet):
    """diffusers' converter reads these names back, so the tests that load them check `original_name`."""
    return renamed(unet.state_dict(), (r".*(?=\.\w+$)", lambda match: original_name(unet, match[0])))


def ldm_vae(vae):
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
    projection = text.pop("text_projection.weight", torch.eye(len(text["final_layer_norm.bias"])))
    text |= {"text_projection": projection.T, "logit_scale": torch.tensor(4.6)}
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
