"""How far the fast Mask R-CNN's detections lie from those of torchvision's settings, and how fast it is."""

import copy
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2
from torchvision.ops import box_iou

from hoifast.imaging.reading import read_image
from hoifast.perception.instances import Instance
from hoifast.perception.maskrcnn import MaskRCNN
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render

ON_GPU = torch.cuda.is_available()
DEVICE, MOST_PHOTOS = "cuda" if ON_GPU else "cpu", 200 if ON_GPU else 2


def movement(expected: Sequence[list[Instance]], actual: Sequence[list[Instance]]) -> dict[str, object]:
    """Each expected instance, the best first, takes the free one of its class that overlaps it most."""
    boxes, masks, scores = [], [], []
    for instances, free in zip(expected, map(list, actual), strict=True):
        for instance in instances:
            overlaps = [
                float(box_iou(torch.tensor([instance.box]), torch.tensor([other.box])))
                * (other.label == instance.label)
                for other in free
            ]
            if max(overlaps, default=0) >= 0.5:
                other = free.pop(int(np.argmax(overlaps)))
                boxes.append(max(overlaps))
                scores.append(abs(other.score - instance.score))
                union = (other.mask | instance.mask).sum()
                masks.append((other.mask & instance.mask).sum() / union if union else 1.0)

    def spread(values: list[float], worst) -> str:
        return f"{statistics.median(values):.3f}, {worst(values):.3f}" if values else ""

    return {
        "Found again": f"{len(boxes)} of {sum(map(len, expected))}",
        "New": sum(map(len, actual)) - len(boxes),
        "Box IoU: median, worst": spread(boxes, min),
        "Mask IoU": spread(masks, min),
        "Score change": spread(scores, max),
    }


def _random_network(images: torch.Tensor) -> torch.nn.Module:
    """Its batch norms are fitted to `images`, so that its activations have a trained network's scale."""
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn_v2().eval().requires_grad_(False).to(DEVICE)
    model.roi_heads.detections_per_img = 10
    model.roi_heads.box_predictor.cls_score.weight *= 6
    if not ON_GPU:
        model.transform.min_size = (128,)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(images[:2] / 255)
    return model.eval()


def compare_detectors(photos: Path | None) -> list[dict[str, object]]:
    """With COCO's weights on `photos`. Without them, random weights on drawings show little but the speed."""
    if photos:
        files = [
            path for path in sorted(photos.iterdir()) if path.suffix.lower() in Image.registered_extensions()
        ]
        pictures = map(read_image, files[:MOST_PHOTOS])
    else:
        pictures = (
            Image.fromarray(render(seed, each).image) for seed, each in enumerate(INTERACTIONS[:MOST_PHOTOS])
        )
    squares = np.stack([ImageOps.fit(picture, (512, 512)) for picture in pictures])
    images = torch.from_numpy(squares).permute(0, 3, 1, 2).to(DEVICE)
    stock = MaskRCNN(DEVICE) if photos else MaskRCNN(DEVICE, model=_random_network(images), min_score=0)
    fast, half = (
        MaskRCNN(DEVICE, model=copy.deepcopy(stock.model), min_score=stock.min_score, fast=True)
        for _ in range(2)
    )
    half.model.rpn._post_nms_top_n = stock.model.rpn._post_nms_top_n

    rows, expected = [], None
    for name, detector in (
        ("fp32, 1,000 proposals", stock),
        ("fp16, 1,000", half),
        ("fp16, 300 (the default)", fast),
    ):
        found, seconds = [], []
        for image in images.split(1):
            began = time.perf_counter()
            found += detector(image)  # which waits for the device
            seconds.append(time.perf_counter() - began)
        expected = expected or found
        rows.append(
            {
                f"Mask R-CNN, {'COCO' if photos else 'random'} weights, {len(images)} images": name,
                "An image": f"{1e3 * statistics.median(seconds[1:] or seconds):.1f} ms",
                **movement(expected, found),
            }
        )
    return rows
