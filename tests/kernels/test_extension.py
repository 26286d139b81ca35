from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from hoifast_kernels import attention_masks, extension, operations


@pytest.fixture(autouse=True)
def selected(monkeypatch):
    """The GPUs that `torch.cuda.device` has selected just now."""
    devices = []

    @contextmanager
    def select(device):
        devices.append(device)
        yield
        devices.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    return devices


def test_the_extension_is_tried_on_the_gpu_that_will_run_it(monkeypatch, selected):
    monkeypatch.setattr(extension, "load", lambda: SimpleNamespace(probe=lambda: f"tried on {selected[-1]}"))
    assert "tried on cuda:1" in extension.obstacle(torch.device("cuda:1"))


@pytest.mark.parametrize(
    ("load", "says"),
    [
        (Mock(side_effect=ModuleNotFoundError()), "nvcc"),
        (Mock(side_effect=ImportError("GLIBCXX_3.4.32 not found")), "GLIBCXX"),
        (lambda: SimpleNamespace(probe=lambda: "the driver is too old"), "driver is too old"),
    ],
    ids=["not built", "does not load", "cannot run"],
)
def test_without_the_extension_the_masks_use_their_reference(monkeypatch, load, says):
    monkeypatch.setattr(extension, "load", load)
    gpu = torch.device("cuda:0")
    assert says in extension.obstacle(gpu)
    assert operations.fused(gpu).attention_masks is attention_masks.reference
