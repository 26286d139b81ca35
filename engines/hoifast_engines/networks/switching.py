"""Changes a lowered U-Net's weights in place, where graphs and captures read them by address.

Lowering folds norms into weights, joins layers and hands carries on, so a LoRA's change to one source weight
reaches many buffers. A switch therefore lowers the U-Net again, from source weights that never change, into
the buffers that it has. Nothing is added and subtracted, so no rounding builds up, and NaN leaves no trace.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hoifast_engines.networks.lowering import Lowering
from hoifast_engines.networks.unet import UNet

Changes = Mapping[str, Callable[[Tensor], Tensor]]  # by the name of a source weight; from fp32 to fp32
NO_CHANGES: Changes = {}


class Switch:
    """Lowers `source` to `unet`, which can then take any `Changes` to the weights named in `targets`."""

    @torch.inference_mode(False)  # or its buffers could be written only in that mode
    def __init__(self, to: Lowering, source: Any, targets: Collection[str]) -> None:
        # Spatial kernels are most of a U-Net, and each reaches only its own buffers. Few LoRAs change them.
        kernels = {name for name, weight in source.named_parameters() if weight.shape[2:].numel() > 1}

        def kept(name: str, weight: Tensor) -> Tensor:
            device = "meta" if name in kernels and name not in targets else to.device
            narrow = weight.ndim > 1 and weight.dtype.itemsize > to.dtype.itemsize
            return nn.Parameter(weight.to(device, to.dtype if narrow else weight.dtype, copy=True), False)

        self._source = copy.deepcopy(
            source, {id(each): kept(name, each) for name, each in source.named_parameters()}
        )
        self._to, self._kernels = _Recording(to), kernels
        self.unet = UNet(self._to, source)
        self._stale = set(targets)  # the source weights that the buffers may hold in a changed form
        self.buffers = self._lower(NO_CHANGES)  # all that a switch may write
        self._active: Changes | None = NO_CHANGES  # None after a switch that failed

    def to(self, changes: Changes, after_writing: Callable[[], None]) -> None:
        """It does not wait for the device. After any failure, the next call writes everything again."""
        if changes is not self._active:
            self._active = None
            self._lower(changes)
            after_writing()
            self._active = changes

    def _lower(self, changes: Changes) -> list[Tensor]:
        self._stale |= changes.keys()
        weights = dict(self._source.named_parameters())
        unchanged = {weights[name] for name in self._kernels - self._stale}
        again = _Rewriting(self._to, {weights[name]: change for name, change in changes.items()}, unchanged)
        UNet(again, self._source)
        self._stale = set(changes)
        return again.written


class _Recording(Lowering):
    def __init__(self, to: Lowering) -> None:
        super().__init__(to.device, to.dtype, consumes=to.consumes)
        self.made: list[Tensor] = []

    def buffer(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        self.made.append(super().buffer(tensor, dtype))
        return self.made[-1]


class _Rewriting(Lowering):
    """Fills the buffers that `first` made, in their order. An `unchanged` weight is read without its data."""

    def __init__(
        self, first: _Recording, changes: Mapping[Tensor, Callable[[Tensor], Tensor]], unchanged: set[Tensor]
    ) -> None:
        super().__init__(first.device, first.dtype)
        self.changes, self.unchanged, self.remaining = changes, unchanged, iter(first.made)
        self.written: list[Tensor] = []

    def read(self, parameter: Tensor) -> Tensor:
        if parameter.is_meta or parameter in self.unchanged:
            return torch.empty(parameter.shape, device="meta")
        weight = super().read(parameter)
        return self.changes[parameter](weight) if parameter in self.changes else weight

    def buffer(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        buffer, values = next(self.remaining), self.read(tensor)
        if not values.is_meta:
            self.written.append(buffer.copy_(values))
        return buffer
