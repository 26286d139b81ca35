"""These tests run on a GPU, and in CI on the simulated one. A wait for the device in any step fails them."""

from contextlib import contextmanager

import pytest
import torch

from hoifast.runtime import executor
from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.tuning import Tuner
from tests.simulated_cuda import timeline
from tests.support.pipelines import load


@contextmanager
def sync_debug_mode(mode):
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@pytest.fixture(autouse=True)
def no_waits_in_a_step(monkeypatch):
    """But for capturing and tuning, which happen once."""
    monkeypatch.setattr(executor, "advance", sync_debug_mode("error")(executor.advance))
    for owner, name in (GraphCapturer, "__call__"), (Tuner, "_tune"):
        monkeypatch.setattr(owner, name, sync_debug_mode("default")(getattr(owner, name)))


@pytest.fixture(autouse=True)
def races():
    """Between streams. Only the simulated device can see them."""
    timeline.races.clear()
    yield timeline.races
    assert not timeline.races


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def on_gpu(tiny_folder):
    """With the defaults that a GPU gets."""
    with load(tiny_folder, device="auto") as pipeline:
        assert (pipeline.device.type, pipeline.engine) == ("cuda", "triton")
        yield pipeline
