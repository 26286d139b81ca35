"""ONNX networks whose answers can be worked out on paper."""

import json
import warnings

import onnx
import torch

COLOURS = {"background": (0, 0, 0), "person": (255, 0, 0), "horse": (0, 255, 0), "ball": (0, 0, 255)}


class Brightest(torch.nn.Module):
    """A SimCC network that puts every joint on the crop's reddest pixel."""

    def __init__(self, joints=17):
        super().__init__()
        self.joints = joints

    def forward(self, crops):
        red = crops[:, :1].repeat(1, self.joints, 1, 1) / 4
        return red.amax(2).repeat_interleave(2, 2), red.amax(3).repeat_interleave(2, 2)


class NearestColour(torch.nn.Module):
    """A segmenter of `COLOURS`, with logits at half its input's resolution."""

    def forward(self, images):
        palette = torch.tensor(list(COLOURS.values())).view(1, -1, 3, 1, 1) / 255
        return -4 * (torch.nn.functional.avg_pool2d(images, 2)[:, None] - palette).square().sum(2)


def export(module, path, size=(64, 48), batch=None, labels=None):
    with warnings.catch_warnings(action="ignore"):
        axes = None if batch else {"input": {0: "batch"}}
        example = torch.zeros(batch or 1, 3, *size)
        torch.onnx.export(module, (example,), path, input_names=["input"], dynamic_axes=axes, dynamo=False)
    if labels is not None:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"labels": json.dumps(list(labels))})
        onnx.save(model, path)
    return path


def painted(size, *shapes):
    """A uint8 image [3, H, W] of (label, x1, y1, x2, y2) rectangles."""
    image = torch.zeros(3, *size, dtype=torch.uint8)
    for label, x1, y1, x2, y2 in shapes:
        image[:, y1:y2, x1:x2] = torch.tensor(COLOURS[label]).view(3, 1, 1)
    return image
