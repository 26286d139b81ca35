"""What fits on a device. Work is sized beforehand, because Windows' driver spills where others refuse."""

import psutil
import torch

from hoifast_engines.device import device_lock

WORKING_BYTES = 3 * 10**9  # that a GPU keeps free for sampling, or a quarter of a smaller one


def free_bytes(device: torch.device) -> int:
    """On a GPU, PyTorch first gives back the memory that it has cached."""
    if device.type == "cuda":
        with device_lock(device):  # not during a capture
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        torch.mps.empty_cache()
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return psutil.virtual_memory().available


def fits(size: int, device: torch.device) -> bool:
    """Empties PyTorch's cache only if it has to, since filling it again takes time."""
    beside_the_cache = device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0]
    return beside_the_cache or size <= free_bytes(device)


def placement(parameters: int, device: torch.device, dtype: torch.dtype) -> tuple[torch.device, torch.dtype]:
    """For a network that runs once a picture. It stays on the host if it would crowd out the sampling."""
    if device.type == "cuda":
        working = min(WORKING_BYTES, torch.cuda.mem_get_info(device)[1] // 4)
        if not fits(parameters * dtype.itemsize + working, device):
            return torch.device("cpu"), torch.float32
    return device, dtype


def is_out_of_memory(error: BaseException) -> bool:
    """MPS raises a plain `RuntimeError`, with the second message for a single tensor that is too large."""
    on_mps = str(error).startswith(("MPS backend out of memory", "Invalid buffer size"))
    return isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and on_mps)
