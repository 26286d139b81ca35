import cv2
import numpy as np
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # on a CPU, Triton interprets


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm())


def pixel_gap(first, second):
    """The largest difference between two images, in 8-bit levels."""
    assert first.size == second.size
    return int(np.abs(np.asarray(first).astype(int) - np.asarray(second)).max())


def psnr(first, second):
    return cv2.PSNR(np.asarray(first), np.asarray(second))


def random(*shape, seed=0, dtype=torch.float32, device=DEVICE):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)
    return torch.randn(shape, generator=generator).to(device, dtype)
