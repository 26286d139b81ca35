"""A convolution with no bias, on NHWC maps. The weight is [out, in, k, k] in channels-last memory."""

import torch
import torch.nn.functional as F
from torch import Tensor


def reference(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, padding).permute(0, 2, 3, 1).contiguous()


def fused(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """cuDNN's, autotuned. Calling it directly leaves the process's `cudnn.benchmark` alone."""
    y = torch.cudnn_convolution(
        x.permute(0, 3, 1, 2),
        weight,
        padding=(padding, padding),
        stride=(stride, stride),
        dilation=(1, 1),
        groups=1,
        benchmark=True,
        deterministic=True,
        allow_tf32=False,
    )
    return y.permute(0, 2, 3, 1).contiguous()
