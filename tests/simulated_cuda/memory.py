"""The device's memory: the storages of its live tensors. Nothing is cached, and nothing fragments."""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(eq=False)
class Card:
    total: int
    spills: bool = False  # as Windows' driver does, into the host's memory
    used: int = 0
    peak: int = 0

    def release(self, size):
        self.used -= size


_cards = [Card(80 << 30)]
_allocations = weakref.WeakValueDictionary()  # by address


class Allocation:
    """Bytes of the current card, for as long as this object lives."""

    def __init__(self, size):
        self.size, current = size, _cards[-1]
        if current.used + size > current.total and not current.spills:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        current.used += size
        current.peak = max(current.peak, current.used)
        weakref.finalize(self, current.release, size)


class Pool:
    """CUDA graphs' memory. It keeps the most that any of their captures needed."""

    held = None

    @contextmanager
    def capturing(self):
        current, size = _cards[-1], self.held.size if self.held else 0
        self.held = None
        before, current.peak = current.peak, current.used
        yield
        size, current.peak = max(size, current.peak - current.used), max(before, current.peak)
        self.held = Allocation(size)


@contextmanager
def card(total, *, spills=False):
    """An empty card of `total` bytes, for the tensors that are made inside the block."""
    gc.collect()
    _cards.append(Card(int(total), spills))
    try:
        yield _cards[-1]
    finally:
        _cards.pop()


def allocate(tensor):
    """For the storage of a host's tensor that stands for the device's. Views share one."""
    storage = tensor.untyped_storage()
    return _allocations.get(storage.data_ptr()) or _allocations.setdefault(
        storage.data_ptr(), Allocation(storage.nbytes())
    )


def mem_get_info(device=None):
    return max(0, _cards[-1].total - _cards[-1].used), _cards[-1].total
