"""The operations that have a faster form on OpenVINO's CPU kernels than their references have.

Those kernels run near the processor's peak, so only fewer multiplications are faster: 3×3 convolutions use
Winograd's algorithm (Lavin and Gray, 2016). These functions are for `Graph` to record, not for PyTorch.
"""

from collections.abc import Container
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_engines.backends.openvino.graph import storage_of
from hoifast_kernels.attention import split_heads
from hoifast_kernels.operations import REFERENCE, Operations

POINTS = 0, 1, -1, 0.5, -2  # at which the polynomials are evaluated, besides infinity
BAND_BYTES = 2**22  # of transformed tiles at a time, so that they stay in the processor's cache
LANES = 16  # fp32 sums in one AVX-512 register
MAX_BANDS = 24  # each adds nodes to the graph
COPIED_ELEMENTS = 2**20  # OpenVINO's own convolution copies its weight, so it takes only smaller ones


def operations(convolution: "Convolution") -> Operations:
    return replace(
        REFERENCE,
        convolution=convolution,
        group_norm=group_norm,
        attention=attention,
        geglu=geglu,
        add_linear=add_linear,
    )


class Convolution:
    """The graphs that are made with one of these share its transformed weights."""

    def __init__(self, changing: Container[int]) -> None:
        self._changing = changing  # as for a `Graph`
        self._transformed: dict[tuple[Tensor, int], Tensor] = {}  # by the weight's identity, and the tile
        self._versions: dict[tuple[Tensor, int], int] = {}

    @torch.inference_mode()
    def follow_changes(self) -> None:
        """Transforms again, in place, each weight that has been written since."""
        for (weight, tile), version in self._versions.items():
            if weight._version != version:
                self._transformed[weight, tile].copy_(_transformed(weight, tile))
                self._versions[weight, tile] = weight._version

    def __call__(self, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        changes = storage_of(weight) in self._changing
        if stride == 1 and (tile := _tile_side(x, weight)):
            if (weight, tile) not in self._transformed:
                self._transformed[weight, tile] = _transformed(weight, tile)
                if changes:
                    self._versions[weight, tile] = weight._version
            return _winograd(x, self._transformed[weight, tile], weight.shape[-1], padding)
        if weight.numel() < COPIED_ELEMENTS and not changes:
            return REFERENCE.convolution(x, weight, stride, padding)
        windows = _windows(x, weight.shape[-1], stride, padding, 0)
        patches = _gather(x, windows).view(*windows.shape[:3], -1)
        return F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1))


def _tile_side(x: Tensor, weight: Tensor) -> int | None:
    """Of Winograd's input tiles. For a 3×3 kernel, 6 leaves 1/4 of the multiplications and 4 leaves 4/9.

    But 6 magnifies rounding too much for bf16. The transformed weights are 4 and 1.8 times as large, so the
    widest layers get them only in bf16: in fp32 they would cost SD 1.5 another 1.4 GB. In narrow layers and
    small maps, the transforms would cost what is saved.
    """
    width, kernel = min(weight.shape[:2]), weight.shape[-1]
    if x.dtype == torch.float32:
        tile, gains = 6 if kernel == 3 else 4, 64 <= width <= 640 and x.shape[:3].numel() >= 16 * 16
    else:
        tile, gains = 4, width >= 256 and x.shape[1:3].numel() >= 16 * 16
    return tile if gains and kernel > 1 else None


@cache
def _transforms(tile: int, kernel: int) -> tuple[Tensor, ...]:
    """The paper's Bᵀ, G and Aᵀ, by Toom and Cook's method, for flattened square tiles."""

    def vandermonde(terms: int) -> Tensor:
        finite = [[point**power for power in range(terms)] for point in POINTS[: tile - 1]]
        return torch.tensor([*finite, [0] * (terms - 1) + [1]], dtype=torch.float64)

    matrices = vandermonde(tile).inverse().T, vandermonde(kernel), vandermonde(tile - kernel + 1).T
    return tuple(torch.kron(each.contiguous(), each.contiguous()).float() for each in matrices)


def _transformed(weight: Tensor, tile: int) -> Tensor:
    """[out, in, k, k] to [tile², out, in]. In bf16 the tile is 4, whose G holds only 0 and ±1."""
    taps = weight.permute(2, 3, 0, 1).flatten(0, 1).flatten(1)
    return (_transforms(tile, weight.shape[-1])[1].to(weight.dtype) @ taps).view(-1, *weight.shape[:2])


def _winograd(x: Tensor, weight: Tensor, kernel: int, padding: int) -> Tensor:
    points, _, channels = weight.shape
    tile = round(points**0.5)
    step = tile - kernel + 1
    forward, _, back = (matrix.to(x.dtype) for matrix in _transforms(tile, kernel))
    windows = _windows(x, tile, step, padding, step - 1)
    batch, rows, columns = windows.shape[:3]
    row_bytes = points * columns * max(weight.shape[1:]) * x.element_size()
    band_rows = max(BAND_BYTES // row_bytes, -(-256 // columns))  # fewer tiles would wait for the weights
    bands = []
    for band in windows.flatten(0, 1).tensor_split(min(max(1, batch * rows // band_rows), MAX_BANDS)):
        tiles = forward @ _gather(x, band.permute(2, 3, 0, 1)).view(points, -1)
        y = back @ (tiles.view(points, -1, channels) @ weight.mT).view(points, -1)
        bands.append(y.view(step, step, len(band), columns, -1).permute(2, 0, 3, 1, 4))
    height, width = (side + 2 * padding - kernel + 1 for side in x.shape[1:3])
    return torch.cat(bands).reshape(batch, rows * step, columns * step, -1)[:, :height, :width]


def _windows(x: Tensor, side: int, stride: int, padding: int, overhang: int) -> Tensor:
    """[B, rows, columns, side, side]: the index of each window's pixels. Padding's is out of range."""
    count = x.shape[:3].numel()
    pixels = torch.arange(count, dtype=torch.int32).view(x.shape[:3])
    padded = F.pad(pixels, (padding, padding + overhang) * 2, value=count)
    return padded.unfold(1, side, stride).unfold(2, side, stride)


def _gather(x: Tensor, pixels: Tensor) -> Tensor:
    """OpenVINO's Gather gives zeros for an index that is out of range, so nothing has to be padded."""
    return x.flatten(0, 2).index_select(0, pixels.flatten())


def group_norm(
    x: Tensor,
    skip: Tensor | None,
    shift: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    silu: bool,
) -> Tensor:
    """From each channel's moments. OpenVINO's own would transpose the map to channels-first and back."""
    y = (x if skip is None else torch.cat([x, skip], -1)).flatten(1, 2)
    mean = y.mean([1], True)  # summed in fp32, whatever the map's precision
    deviation, mean = y - mean, mean.float()
    variance = (deviation * deviation).mean([1], True).float().unflatten(2, (groups, -1))
    centre = (mean + shift[:, None]).unflatten(2, (groups, -1))
    offset = centre - centre.mean([3], True)
    scale = ((variance + offset * offset).mean([3], True) + eps).rsqrt() * weight.view(groups, -1)
    y = y * scale.flatten(2) + ((offset * scale).flatten(2) - mean * scale.flatten(2) + bias)
    return (F.silu(y) if silu else y).to(x.dtype).unflatten(1, x.shape[1:3])


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """In bf16, self-attention is faster with values that fill whole registers, so zeros are added to them."""
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    width = value.shape[-1]
    if width % LANES and value.dtype == torch.bfloat16 and key.shape == query.shape:
        value = F.pad(value, (0, -width % LANES))
    return F.scaled_dot_product_attention(query, key, value)[..., :width].transpose(1, 2).flatten(2)


def geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As two matmuls, whose results need no splitting."""
    value, gate = (F.linear(x, *half) for half in zip(weight.chunk(2), bias.chunk(2), strict=True))
    return value * F.gelu(gate)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """With no reshape after the matmul: OpenVINO 2026.5 takes that for a part of attention, and fails."""
    return F.linear(x.view(*residual.shape[:-1], -1), weight) + residual
