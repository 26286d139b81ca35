"""How threads share a device."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hoifast_engines.graph_spec import BATCH_LATENT_PIXELS

_GPU_LOCKS: dict[torch.device, Any] = {}


def device_lock(device: torch.device) -> Any:
    """A GPU's engines share one: while one captures a CUDA graph, none may wait for the whole device."""
    return _GPU_LOCKS.setdefault(device, threading.RLock()) if device.type == "cuda" else threading.RLock()


class DeviceStream:
    """A device, with the lock and the CUDA stream under which one model's work runs."""

    latent_pixels_that_fit = sys.maxsize  # in one batch

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._queued: deque[torch.cuda.Event] = deque()
        self._lock = device_lock(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._wait_for_caller()

    def _wait_for_caller(self) -> None:
        """Lets later work read the weights that this thread has made on its own stream."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def rows_that_fit(self, latent_pixels: int) -> int:
        """How many images of that size the memory can take in one step. One is always tried."""
        return max(1, self.latent_pixels_that_fit // latent_pixels)

    def batch_rows(self, latent_pixels: int) -> int:
        """How many of them are worth gathering into a batch."""
        return max(1, min(16, BATCH_LATENT_PIXELS // latent_pixels, self.rows_that_fit(latent_pixels)))

    def sync_previous_step(self) -> None:
        """Call it after each step. It waits for the step before, so the device always has one to work on.

        A host that ran further ahead would make a newcomer, or a cancellation, wait for all it had queued.
        """
        if self._stream is not None:
            self._queued.append(self._stream.record_event())
            if len(self._queued) > 1:
                self._queued.popleft().synchronize()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """One thread at a time, on the engine's own device and stream, without gradients."""
        # The caller's modes stay outside: buffers that are made here serve later callers too.
        plain = torch.autocast(self.device.type, enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), plain, ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield
