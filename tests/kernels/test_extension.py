from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from hoifast_kernels import attention_masks, extension, operations


@pytest.mark.parametrize(
    ("load", "says"),
    [
        (Mock(side_effect=ModuleNotFoundError()), "nvcc"),
        (Mock(side_effect=ImportError("GLIBCXX_3.4.32 not found")), "GLIBCXX"),
        (lambda: SimpleNamespace(probe=lambda device: "the driver is too old"), "driver is too old"),
    ],
    ids=["not built", "does not load", "cannot run"],
)
def test_without_the_extension_the_masks_use_their_reference(monkeypatch, load, says):
    monkeypatch.setattr(extension, "load", load)
    gpu = torch.device("cuda:0")
    assert says in extension.obstacle(gpu)
    assert operations.fused(gpu).attention_masks is attention_masks.reference
