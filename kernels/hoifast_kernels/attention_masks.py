"""PIBG's masks for a batch of attention maps and a whole schedule. The kernels are in csrc/.

map(p) = Σ weightᵢ · exp(−|p − pᵢ|² / (2·variance)), divided by its maximum over the image's pixels
mask[step, i, j] = map(factor·j, factor·i) > threshold[step]
"""

import torch
from torch import Tensor

from hoifast_kernels import extension


def reference(
    points: Tensor,  # [maps, P, 3]: x, y, weight; padding has weight 0. fp32 like the rest
    variances: Tensor,  # [maps]
    thresholds: Tensor,  # [maps, steps]
    height: int,
    width: int,
    factor: int,
) -> Tensor:  # [maps, steps, height / factor, width / factor], bool
    x, y, weight = points[..., None].unbind(2)
    falloff = -0.5 / variances[:, None, None]
    across = torch.exp(falloff * (torch.arange(width, device=points.device) - x) ** 2)
    down = torch.exp(falloff * (torch.arange(height, device=points.device) - y) ** 2)
    maps = (weight * down).mT @ across  # a Gaussian is the product of its two axes
    sampled = maps[:, ::factor, ::factor] / maps.amax((1, 2), keepdim=True)  # an empty map is NaN: no mask
    return sampled[:, None] > thresholds[..., None, None]


def fused(
    points: Tensor, variances: Tensor, thresholds: Tensor, height: int, width: int, factor: int
) -> Tensor:
    points, variances, thresholds = (
        tensor.float().contiguous() for tensor in (points, variances, thresholds)
    )
    maps, steps = thresholds.shape
    peaks = points.new_empty(maps)
    masks = points.new_empty(maps, steps, height // factor, width // factor, dtype=torch.bool)
    extension.load().attention_masks(
        points=points.data_ptr(),
        variances=variances.data_ptr(),
        thresholds=thresholds.data_ptr(),
        peaks=peaks.data_ptr(),
        masks=masks.data_ptr(),
        maps=maps,
        count=points.shape[1],
        steps=steps,
        height=height,
        width=width,
        factor=factor,
        stream=torch.cuda.current_stream(points.device).cuda_stream,
    )
    return masks
