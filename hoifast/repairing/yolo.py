"""Regions to repaint from a YOLO model that Ultralytics exported to ONNX, such as a hand detector."""

from ast import literal_eval
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert, nms
from torchvision.transforms.functional import to_tensor

from hoifast.errors import InputError, Option
from hoifast.perception.onnx_network import OnnxNetwork
from hoifast.repairing.records import Region, Regions

MAX_OVERLAP = 0.7  # the IoU over which two boxes are one region, whatever their classes
PADDING = 114, 114, 114  # the grey that Ultralytics trains with


class Yolo:
    """Maps an RGB picture to its marked regions, best first. They are masks if the model segments."""

    def __init__(self, path: Path | str, device: torch.device | str = "cpu", min_score: float = 0.3) -> None:
        self.path, self.min_score = Path(path).expanduser(), min_score
        if self.path.suffix == ".pt":
            raise InputError(
                f"{path} needs converting first: yolo export model={path} format=onnx", field="regions"
            )
        self.network = OnnxNetwork(self.path, device)
        metadata = self.network.metadata
        is_rt_detr = "rtdetr" in (metadata.get("head", "") + metadata.get("description", "")).lower()
        if metadata.get("task") not in ("detect", "segment", "pose") or "names" not in metadata or is_rt_detr:
            advice = " one that `yolo export format=onnx` made of a detection or segmentation model"
            raise InputError(f"{path} is no YOLO export: give ", Option("regions"), advice, field="regions")
        self.names: dict[int, str] = literal_eval(metadata["names"])
        self.end_to_end = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")

    def __call__(self, picture: Image.Image) -> list[Region]:
        size, canvas = np.array(picture.size), np.array(self.network.size[::-1])
        fitted = np.maximum(size * min(canvas / size), 1).round().astype(int)
        corner, letterbox = (canvas - fitted) // 2, Image.new("RGB", canvas.tolist(), PADDING)
        letterbox.paste(Image.fromarray(cv2.resize(np.array(picture), fitted.tolist())), corner.tolist())
        rows, *prototypes = (each[0] for each in self.network(to_tensor(letterbox)[None]))

        # A row is a box, its score, its class, and the weights of the mask prototypes.
        if not self.end_to_end and rows.shape[1] != 6:  # the raw head has a column for each anchor
            boxes, scores, weights = rows.T.tensor_split([4, 4 + len(self.names)], dim=1)
            rows = torch.column_stack([box_convert(boxes, "cxcywh", "xyxy"), *scores.max(1), weights])
        rows, regions = rows[rows[:, 4] > self.min_score], []
        for row in rows[nms(rows[:, :4], rows[:, 4], MAX_OVERLAP)]:
            ends = ((row[:4].numpy().reshape(2, 2) - corner) * size / fitted).clip(0, size).round()
            extent, mask = (ends[1] - ends[0]).astype(int).tolist(), None
            if min(extent) > 0 and prototypes:
                logits = Image.fromarray(torch.tensordot(row[6:], prototypes[0], 1).numpy())
                window = ((ends * fitted / size + corner) / canvas).clip(0, 1) * logits.size
                enlarged = logits.resize(extent, Image.Resampling.BILINEAR, tuple(window.flat))
                mask = Image.fromarray(np.array(enlarged) > 0).convert("L")
            if min(extent) > 0 and (mask is None or mask.getbbox()):
                regions.append(
                    Region(self.names[int(row[5])], tuple(ends.ravel().tolist()), mask, marked=True)
                )
        return regions


def load_regions(given: Regions | Path | str | None) -> Regions | None:
    """A path names a YOLO export."""
    return Yolo(given) if isinstance(given, Path | str) else given
