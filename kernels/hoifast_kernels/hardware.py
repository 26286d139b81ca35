"""What the kernels' launchers ask about a GPU."""

import torch


def has_tma(device: torch.device) -> bool:
    """Hopper and later have the tensor memory accelerator. Ampere and Ada load through pointers."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
