"""The semantic segmenter that stands in for Mask R-CNN."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.mini.render.scene import SIZE
from tools.mini.train.backbone import WIDTHS, Backbone
from tools.mini.train.loop import Run, fit, seeded
from tools.mini.train.spoilt import LABELS, recoloured, spoilt_pool

_BATCH = 16


class SegmenterNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.head = nn.Sequential(nn.Conv2d(WIDTHS[0], 4 * len(LABELS), 3, padding=1), nn.PixelShuffle(2))
        self.presence = nn.Linear(WIDTHS[-1], len(LABELS))

    def classify(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of each pixel's class [N, C, H/2, W/2], and of each class being there at all [N, C]."""
        features, summary = self.backbone(4 * (images - 0.5))
        return self.head(features).float(), self.presence(summary).float()

    def forward(self, images: Tensor) -> Tensor:
        # Doubt about the whole object outweighs a few pixels that look like it.
        pixels, presence = self.classify(images)
        return pixels - 4 * F.softplus(-presence)[..., None, None]


def train_segmenter(run: Run, steps: int) -> None:
    pool = spoilt_pool(run)
    model = run.place(seeded(SegmenterNet))

    def losses(_: int) -> dict[str, Tensor]:
        rows = torch.randint(len(pool["images"]), (_BATCH,))
        images, classes = pool["images"][rows].to(run.device) / 255, pool["classes"][rows].to(run.device)
        # Mirror, shift and zoom, since outside pictures are not framed as the renderer frames them.
        zoom = (0.12 * torch.randn(_BATCH, 1, 1)).exp() * torch.eye(2)
        zoom[::2, 0] *= -1
        warp = torch.cat([zoom, 0.08 * torch.randn(_BATCH, 2, 1)], dim=2).to(run.device)
        with torch.autocast(run.device.type, enabled=False):  # bfloat16 cannot hold a pixel's position
            fine, coarse = (F.affine_grid(warp, [_BATCH, 1, side, side], False) for side in (SIZE, SIZE // 2))
        images = F.grid_sample(images, fine, padding_mode="border", align_corners=False)
        classes = F.grid_sample(classes[:, None].float(), coarse, "nearest", "border", False)[:, 0].long()
        # One image of coloured noise, in which there is nothing to find.
        side = int(torch.randint(2, 32, ()))
        images[0], classes[0] = F.interpolate(torch.rand(1, 3, side, side), SIZE, mode="bilinear")[0], 0

        images = recoloured(images - 0.5, deviation=0.25) + 0.5
        pixels, presence = model.classify(images.contiguous(memory_format=torch.channels_last))
        present = torch.zeros_like(presence).scatter_(1, classes.flatten(1), 1.0)
        return {
            "pixels": F.cross_entropy(pixels, classes),
            "presence": 0.2 * F.binary_cross_entropy_with_logits(presence, present),
        }

    fit(run, "segmenter", model, losses, steps, rate=5e-3)
