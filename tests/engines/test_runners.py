import gc
from contextlib import nullcontext, suppress
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.backends.runners import StaticRunner, eager, split_into_buckets
from hoifast_engines.networks.lowering import on_device
from tests.engines.toys import CPU, Mixer, mixer_inputs, networks_of

BUCKETS = (1, 2, 4, 8)


@pytest.mark.parametrize(
    ("rows", "buckets", "parts"),
    [
        (3, BUCKETS, [(3, 4)]),
        (5, BUCKETS, [(4, 4), (1, 1)]),
        (6, BUCKETS, [(6, 8)]),
        (18, BUCKETS, [(8, 8), (8, 8), (2, 2)]),
        (5, (4,), [(4, 4), (1, 4)]),
    ],
)
def test_rows_are_split_into_buckets(rows, buckets, parts):
    assert list(split_into_buckets(rows, buckets)) == parts


def static(network, limit=8):
    """Like a CUDA graph, each plan writes into the same outputs every time."""
    made = []

    def make_plan(buffers):
        made.append(tuple(buffers[0].shape))
        outputs = network(*buffers)
        return lambda: tuple(old.copy_(new) for old, new in zip(outputs, network(*buffers), strict=True))

    return StaticRunner(make_plan, BUCKETS, limit), made


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 2)), min_size=2, max_size=4))
def test_static_results_equal_eager_ones_and_outlive_later_calls(calls):
    runner, _ = static(Mixer())
    inputs = [mixer_inputs(*call) for call in calls]
    results = [runner(list(x), prompts) for x, prompts in inputs]
    for result, (x, prompts) in zip(results, inputs, strict=True):
        torch.testing.assert_close(result, eager(Mixer())(list(x), prompts))


def test_the_least_recently_used_plan_goes():
    runner, made = static(Mixer(), limit=2)
    for tokens in 1, 2, 1, 3, 1, 2:
        runner(*mixer_inputs(1, 1, tokens))
    assert [shape[1] for shape in made] == [1, 2, 3, 2]


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_during_a_capture(monkeypatch, fails):
    for name in "Stream", "CUDAGraph", "current_stream":
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in "graph", "stream":
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    collecting = []

    def plan():
        collecting.append(gc.isenabled())
        if fails and len(collecting) == 2:
            raise torch.OutOfMemoryError

    with suppress(torch.OutOfMemoryError):
        GraphCapturer()(plan)
    assert [*collecting, gc.isenabled()] == [True, False, True]  # the warm-up, the capture, and afterwards


def test_a_network_is_copied_only_to_move_it(stock):
    unet = networks_of(stock).unet
    assert on_device(unet, CPU) is unet
    moved = on_device(unet, torch.device("meta"))
    assert {buffer.device.type for buffer in moved.buffers()} == {moved.entry.carry.device.type} == {"meta"}
    assert {buffer.device.type for buffer in unet.buffers()} == {"cpu"}
    assert moved.entry.weight.is_contiguous(memory_format=torch.channels_last)
