"""The pose model. It has RTMPose's inputs and outputs, and its peaks are as high as a joint is sound."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast.perception.parts import BODY_JOINTS
from hoifast.perception.pose import crop, crop_windows
from tools.mini.train.backbone import STRIDE, WIDTHS, Backbone
from tools.mini.train.loop import Run, fit, seeded
from tools.mini.train.spoilt import recoloured, spoilt_pool

INPUT_SIZE = (128, 96)
_BATCH = 24
_PEAK_WIDTH = 2.5  # of the output's Gaussians, in pixels of the crop
_TOLERANCE = 8.0  # a joint placed this many pixels wrong keeps 61% of its confidence


class PoseNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.head = nn.Conv2d(WIDTHS[0], 2 * BODY_JOINTS, 1)
        self.overall = nn.Linear(WIDTHS[-1], BODY_JOINTS)
        rows, columns = (STRIDE * torch.arange(side // STRIDE) + (STRIDE - 1) / 2 for side in INPUT_SIZE)
        self.register_buffer("cells", torch.cartesian_prod(rows, columns).flip(1), persistent=False)

    def locate(self, crops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Per joint: log-probabilities [N, 17, cells], the mean (x, y) under them, the confidence's logit."""
        features, summary = self.backbone(crops)
        where, soundness = self.head(features).float().flatten(2).chunk(2, dim=1)
        log_probabilities = where.log_softmax(dim=-1)
        probabilities = log_probabilities.exp()
        position = torch.stack([(probabilities * axis).sum(dim=-1) for axis in self.cells.T], dim=-1)
        logit = (probabilities.detach() * soundness).sum(dim=-1) + self.overall(summary)
        return log_probabilities, position, logit

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """SimCC's two axes, at two bins a pixel: a Gaussian at the joint, as high as its confidence."""
        _, position, logit = self.locate(crops)

        def peak(centre: Tensor, side: int) -> Tensor:
            offset = torch.arange(2 * side, device=crops.device) / 2 - centre[..., None]
            return logit.sigmoid()[..., None] * torch.exp(-0.5 * (offset / _PEAK_WIDTH) ** 2)

        return peak(position[..., 0], INPUT_SIZE[1]), peak(position[..., 1], INPUT_SIZE[0])


def train_pose(run: Run, steps: int) -> None:
    pool = spoilt_pool(run)
    model = run.place(seeded(PoseNet))
    images = pool["images"].permute(0, 2, 3, 1).numpy()
    has_person = pool["boxes"].any(dim=1).float()

    def losses(_: int) -> dict[str, Tensor]:
        rows = has_person.multinomial(_BATCH, replacement=True)
        boxes = pool["boxes"][rows] + 2.5 * torch.randn(_BATCH, 4)  # a detector's boxes are not exact
        windows = crop_windows(boxes.numpy(), INPUT_SIZE)
        crops = torch.stack([crop(images[k], w, INPUT_SIZE) for k, w in zip(rows, windows, strict=True)])
        crops = crops.to(run.device, memory_format=torch.channels_last)
        joints = (
            (pool["joints"][rows].numpy() - windows[:, None, :2]) / windows[:, None, 2:] * INPUT_SIZE[::-1]
        )
        joints = torch.from_numpy(joints.astype(np.float32)).to(run.device)
        soundness = pool["soundness"][rows].to(run.device)

        log_probabilities, position, logit = model.locate(recoloured(crops, deviation=1))
        across, down = (joints[..., k, None] - model.cells[:, k] for k in range(2))
        target = (-0.5 * (across.square() + down.square()) / 2.5**2).clamp(min=-40).softmax(dim=-1)
        error = (position - joints).norm(dim=-1)
        deserved = soundness * torch.exp(-0.5 * (error.detach() / _TOLERANCE) ** 2)
        return {
            "heatmap": -(soundness * (target * log_probabilities).sum(dim=-1)).mean(),
            "position": 0.2 * (soundness * error).mean(),
            "confidence": 6 * F.binary_cross_entropy_with_logits(logit, deserved),
        }

    fit(run, "pose", model, losses, steps, rate=5e-3)
