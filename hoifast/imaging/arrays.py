"""NumPy arrays and torch tensors as pictures. Nothing here imports torch."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from hoifast.errors import InputError

CHANNELS = (1, 3, 4)


@runtime_checkable
class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def __array__(self) -> Any: ...


def from_array(source: Any, name: str) -> Image.Image:
    """Takes [H, W], [H, W, C] or [C, H, W], alone or as a batch of one. Floats run from 0 to 1."""
    if is_tensor := hasattr(source, "detach"):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    values = np.asarray(source)
    shape = list(values.shape)
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 3 and len(values) in CHANNELS and (is_tensor or values.shape[2] not in CHANNELS):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in CHANNELS)):
        raise InputError(
            f"{name} has the shape {shape}: give one picture as [H, W], [H, W, C] or [C, H, W], "
            "with 1, 3 or 4 channels"
        )
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {values.dtype} values: give integers or floats")
    if values.dtype == np.uint16:
        return Image.fromarray(values if values.ndim == 2 else (values >> 8).astype(np.uint8))

    is_integer, low, high = values.dtype.kind in "iu", values.min(), values.max()
    if is_integer and values.ndim == 2 and low >= 0 and 255 < high < 2**16:
        return Image.fromarray(values.astype(np.uint16))
    levels = values if is_integer else (values.astype(np.float32) * 255).round()
    if not (levels.min() >= 0 and levels.max() <= 255):  # NaN fails too
        raise InputError(
            f"{name} has values from {low:g} to {high:g}: give floats from 0 to 1, or integers from 0 to 255"
        )
    return Image.fromarray(levels.astype(np.uint8))
