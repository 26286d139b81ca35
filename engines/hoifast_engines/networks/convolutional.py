"""The layers that the U-Net and the VAE share."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hoifast_engines.networks.lowering import Lowering, Projections
from hoifast_kernels.operations import Operations


class Convolution(nn.Module):
    def __init__(self, to: Lowering, source: Any) -> None:
        super().__init__()
        self.weight = to.rounded(source.weight)
        self.stride, self.padding = source.stride[0], source.padding[0]
        self.carry = to.bias(source)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        return ops.convolution(x, self.weight, self.stride, self.padding)


class GroupNorm(nn.Module):
    def __init__(self, to: Lowering, source: Any, carry: Tensor, *, silu: bool = True) -> None:
        super().__init__()
        self.shift = to.exact(carry[None])
        self.weight, self.bias = to.exact(source.weight), to.exact(source.bias)
        self.options = source.num_groups, source.eps, silu

    def forward(
        self, ops: Operations, x: Tensor, skip: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        """`shift` replaces the carry with one for each row."""
        return ops.group_norm(
            x, skip, self.shift if shift is None else shift, self.weight, self.bias, *self.options
        )


class Resnet(nn.Module):
    """`carries` has the input's and, in the U-Net's upper half, the skip connection's."""

    def __init__(
        self, to: Lowering, source: Any, carries: Sequence[Tensor], time: Projections | None = None
    ) -> None:
        super().__init__()
        carry = torch.cat(list(carries))
        self.norm1, self.conv1 = GroupNorm(to, source.norm1, carry), Convolution(to, source.conv1)
        self.norm2, self.conv2 = GroupNorm(to, source.norm2, self.conv1.carry), Convolution(to, source.conv2)
        if time is not None:
            projection = source.time_emb_proj
            self.columns = time.add(to.matrix(projection), to.bias(projection) + self.conv1.carry)
        self.projected = source.conv_shortcut is not None
        if self.projected:
            weight = to.matrix(source.conv_shortcut)
            carry = weight @ carry + to.bias(source.conv_shortcut)
            self.from_input = to.rounded(weight[:, : len(carries[0])])
            self.from_skip = to.rounded(weight[:, len(carries[0]) :])
        self.carry = carry + self.conv2.carry
        to.done_with(source)

    def forward(
        self, ops: Operations, x: Tensor, skip: Tensor | None = None, time: Tensor | None = None
    ) -> Tensor:
        h = self.conv1(ops, self.norm1(ops, x, skip))
        h = self.conv2(ops, self.norm2(ops, h, shift=None if time is None else time[:, self.columns]))
        if not self.projected:
            return h + x
        h = ops.add_linear(h, x, self.from_input)
        return h if skip is None else ops.add_linear(h, skip, self.from_skip)


class Downsample(nn.Module):
    def __init__(self, to: Lowering, source: Any, carry: Tensor) -> None:
        super().__init__()
        self.shift, self.conv = to.rounded(carry), Convolution(to, source.conv)
        self.carry = self.conv.carry

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        x = x + self.shift
        if self.conv.padding == 0:  # the VAE pads only the bottom and the right
            x = F.pad(x, (0, 0, 0, 1, 0, 1))
        return self.conv(ops, x)


class Upsample(nn.Module):
    """Nearest upsampling and a 3×3 convolution.

    After doubling, the nine taps of an output pixel see only 2×2 source pixels. Summing the taps that share
    one gives a 2×2 convolution for each of the four pixel phases: 4/9 of the arithmetic.
    """

    def __init__(self, to: Lowering, source: Any, carry: Tensor) -> None:
        super().__init__()
        self.shift, self.conv = to.rounded(carry), Convolution(to, source.conv)
        self.carry = self.conv.carry

        def phases(weight: Tensor, axis: int) -> tuple[Tensor, Tensor]:
            before, centre, after = weight.unbind(axis)
            return torch.stack([before, centre + after], axis), torch.stack([before + centre, after], axis)

        rows = phases(to.read(source.conv.weight), 2)
        self.phases = to.rounded(torch.cat([phase for row in rows for phase in phases(row, 3)]))

    def forward(self, ops: Operations, x: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        x = x + self.shift
        if size is None or size == (2 * x.shape[1], 2 * x.shape[2]):
            return ops.interleave(ops.convolution(x, self.phases, 1, 1))
        # An odd side ends one pixel early, where the padding falls differently.
        return self.conv(ops, F.interpolate(x.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1))


class Head(nn.Module):
    """A network's last norm and convolution. The result is whole, and in fp32."""

    def __init__(self, to: Lowering, network: Any, carry: Tensor) -> None:
        super().__init__()
        self.norm, self.conv = GroupNorm(to, network.conv_norm_out, carry), Convolution(to, network.conv_out)
        self.bias = to.exact(self.conv.carry)

    def forward(self, ops: Operations, x: Tensor) -> Tensor:
        return self.conv(ops, self.norm(ops, x)) + self.bias
