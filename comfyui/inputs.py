"""What both nodes take: pictures, masks, and the files of a detector and a pose model."""

import logging
from typing import Any

import folder_paths
import torch
from comfy import model_management
from torch import Tensor

MODELS = "hoifast"  # the folder under ComfyUI's models/
DETECTION_MEMORY = 2**31  # bytes; an estimate for Mask R-CNN on one picture
MASK_NOISE = 0.1  # what a detector may give where it finds nothing


def field(kind: str | list[str], tooltip: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    return kind, {"tooltip": tooltip, **options}


def model_fields() -> dict[str, Any]:
    files = ["default", *(n for n in folder_paths.get_filename_list(MODELS) if not n.endswith(".json"))]
    where = f"in models/{MODELS}. The default is downloaded on first use"
    return {
        "detector": field(files, f"An ONNX segmenter or Mask R-CNN's weights {where}: COCO's Mask R-CNN."),
        "pose_model": field(files, f"A SimCC ONNX file {where}: RTMPose-m."),
    }


def model_files(values: dict[str, Any]) -> tuple[Any, Any]:
    """Takes the detector and the pose model out of a node's `values`, each as a path or None."""
    detector, pose_model = (
        None if name == "default" else folder_paths.get_full_path_or_raise(MODELS, name)
        for name in (values.pop("detector", "default"), values.pop("pose_model", "default"))
    )
    return detector, pose_model


def make_room() -> torch.device:
    """For the detector, on the device that this returns. It also answers Cancel."""
    model_management.throw_exception_if_processing_interrupted()
    model_management.free_memory(DETECTION_MEMORY, device := model_management.get_torch_device())
    return device


def to_rgb(images: Tensor) -> Tensor:
    """[B, H, W, 1, 3 or 4] -> uint8 [B, H, W, 3]. Upscalers leave values outside 0 to 1."""
    return (images[..., :3].expand(-1, -1, -1, 3).float().clamp(0, 1) * 255).round().byte().cpu().contiguous()


def marked(mask: Tensor) -> Tensor:
    """Two to four dimensions -> uint8 [B, 1, H, W], of 0 and 1. A brush may be less than opaque."""
    mask = mask.reshape(-1, 1, *mask.shape[-2:]).cpu()
    return (mask > (mask.amax((2, 3), keepdim=True) / 2).clamp(min=MASK_NOISE)).byte()


def one_each(batch: Tensor, count: int, name: str) -> Tensor:
    if len(batch) not in (1, count):
        raise ValueError(f"{name} holds {len(batch)} pictures for a batch of {count}: give one, or one each.")
    return batch.expand(count, *batch.shape[1:])


def report(lines: list[str]) -> str:
    logging.info("hoifast: %s", text := "\n".join(lines))
    return text
