"""The names that a U-Net's layers have in the original code, which kohya's LoRAs for SDXL keep."""

import re
from typing import Any

_IN_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_OUTER = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_INNER = re.compile(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)")


def original_name(unet: Any, layer: str) -> str:
    """`layer` is diffusers' name for it."""
    if not (match := _INNER.fullmatch(layer)):
        return _OUTER.get(layer, layer)
    side, level, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    period, slot = unet.config.layers_per_block + 1, int(kind == "attentions")
    rest = _IN_RESNET.get(rest, rest) if kind == "resnets" else rest
    if kind == "downsamplers":
        return f"input_blocks.{period * (level + 1)}.0.op"
    if kind == "upsamplers":
        slot = 1 + hasattr(unet.up_blocks[level], "attentions")
        return f"output_blocks.{period * (level + 1) - 1}.{slot}.{rest}"
    return {
        "down": f"input_blocks.{period * level + index + 1}.{slot}.{rest}",
        "mid": f"middle_block.{2 * index + slot}.{rest}",
        "up": f"output_blocks.{period * level + index}.{slot}.{rest}",
    }[side]
