"""Writes the random-weight models that the benchmarks load. A file that is already there is kept."""

import gc

import torch
from safetensors.torch import save_file
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2

from hoifast.perception.maskrcnn import LABELS
from hoifast_engines.host import trim_heap
from tests.support.checkpoints import (
    SD2_INPAINT,
    SD15,
    SDXL,
    TINY,
    TINY_XL,
    clip,
    random_pipeline,
    random_xl_pipeline,
)

# For 128×128 images. It has few blocks because torch.compile takes seconds for each on a CPU.
SMALL = TINY | {
    "unet": {
        "sample_size": 16,
        "block_out_channels": [64, 128],
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
        "layers_per_block": 1,
        "attention_head_dim": 4,
        "cross_attention_dim": 64,
    },
    "vae": TINY["vae"] | {"sample_size": 128, "block_out_channels": [16, 32, 32, 64]},
    "text": clip(64, 2, 2),
}


def once(path, write):
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        write(unfinished)
        unfinished.rename(path)
        gc.collect()
        trim_heap()  # or a full-size model's gigabytes would stay beside the contenders
    return path


def write_checkpoint(path, full, size=None):
    unet = {"sample_size": size // 8} if size else None
    save_halved(random_pipeline(SD15 if full else SMALL, safety="passes", unet=unet), path)


def write_sd2(path, full):
    """Stable Diffusion 2.1: heads of 64 channels, linear projections, 768 px, and it predicts v."""
    small = {"sample_size": 24, "attention_head_dim": [1, 2], "use_linear_projection": True}
    config, unet = (SD2_INPAINT, {"sample_size": 96, "in_channels": 4}) if full else (SMALL, small)
    scheduler = {"prediction_type": "v_prediction"}
    save_halved(random_pipeline(config, safety="passes", unet=unet, scheduler=scheduler), path)


def write_sdxl(path, full):
    save_halved(random_xl_pipeline(SDXL if full else TINY_XL, unet={} if full else {"sample_size": 32}), path)


def save_halved(pipeline, path):
    for network in pipeline.components.values():
        if isinstance(network, torch.nn.Module):
            torch.nn.Module.half(network)  # diffusers' own `half` warns
    pipeline.save_pretrained(path)


def write_detector(path):
    """A Mask R-CNN that takes every proposal for a person, so that every picture yields detections."""
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn_v2(weights=None, weights_backbone=None).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(0.5)  # at 1 the features grow until every box is degenerate
    model.roi_heads.box_predictor.cls_score.bias[LABELS.index("person")] = 8
    save_file(model.state_dict(), path)
