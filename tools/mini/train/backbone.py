"""The small convolutional U-Net under the pose model and the segmenter."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (32, 48, 64, 80)
STRIDE = 4


def _conv(channels_in: int, channels_out: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(channels_in, channels_out, size, stride, padding=(size - stride + 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), nn.ReLU(inplace=True))


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv(3, WIDTHS[0], STRIDE, STRIDE), _conv(WIDTHS[0], WIDTHS[0]))
        levels = list(pairwise(WIDTHS))
        self.down = nn.ModuleList(nn.Sequential(_conv(a, b, stride=2), _conv(b, b)) for a, b in levels)
        self.whole = nn.Linear(WIDTHS[-1], WIDTHS[-1])
        self.narrow = nn.ModuleList(_conv(b, a, size=1) for a, b in reversed(levels))
        self.up = nn.ModuleList(_conv(a, a) for a, _ in reversed(levels))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, WIDTHS[0], H/4, W/4], and a summary of the whole image [N, WIDTHS[-1]]."""
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        summary = x.mean(dim=(2, 3))
        x = x + self.whole(summary)[..., None, None]
        for narrow, up in zip(self.narrow, self.up, strict=True):
            x = up(F.interpolate(narrow(x), scale_factor=2.0) + skips.pop())
        return x, summary
