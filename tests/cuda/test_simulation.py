"""The faults that the other tests here count on the device to catch."""

import pytest
import torch

from hoifast.sampling import step
from hoifast_engines.backends.cuda_graphs import GraphCapturer
from tests.simulated_cuda import driver

pytestmark = pytest.mark.gpu
simulated = pytest.mark.skipif(not driver.is_installed(), reason="needs the simulated device")


@pytest.mark.parametrize(
    "wait",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu(), lambda x: torch.ones(2).to(x.device)],
    ids=["scalar", "mask", "download", "upload"],
)
def test_a_wait_in_a_step_fails_the_request(on_gpu, monkeypatch, wait):
    masks = step._masks
    monkeypatch.setattr(step, "_masks", lambda state, *rest: (wait(state.latent), masks(state, *rest))[1])
    with pytest.raises(RuntimeError, match="synchronizing"):
        on_gpu.generate("a person", steps=1, rounds=0)


def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@simulated
def test_a_read_from_another_stream_is_a_race_unless_it_waited(races):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        ones = torch.ones(2, device="cuda")
    ones.sum()
    assert races.pop()
    torch.cuda.current_stream().wait_stream(side)
    ones.sum()


@simulated  # a real one that fails may leave the allocator, and so later tests, in an odd state
def test_a_capture_that_fails_leaves_the_callers_stream_and_can_be_tried_again():
    x, capture, own = torch.ones(2, device="cuda"), GraphCapturer(), torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match="capturing"):
        capture(lambda: (x * x.sum().item(),))
    assert torch.cuda.current_stream() == own
    replay = capture(lambda: (x * 2,))
    x.fill_(3)
    assert replay()[0].tolist() == [6, 6]
