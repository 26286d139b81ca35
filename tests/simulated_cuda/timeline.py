"""Streams, CUDA graphs and waits. All work happens at once, and only its order on each stream is kept."""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from itertools import count

import torch

from tests.simulated_cuda import memory

CUDA = torch.device("cuda:0")
counts = Counter()  # of launches, captures, replays, uploads and waits
races = []  # where each one happened
_clock = count(1)
_written = {}  # by the address of a storage: the stream that wrote it last, and when


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream, self.device = id(self), CUDA
        self.after = {}  # for each stream, the time up to which its work comes before this one's next

    def wait_stream(self, other):
        self.follow(other.record_event())

    def follow(self, event):
        for stream, time in event.after.items():
            self.after[stream] = max(time, self.after.get(stream, 0))

    def record_event(self):
        return Event({**self.after, self: next(_clock)})

    def synchronize(self):
        wait_for(self)


class Event:
    def __init__(self, after):
        self.after = after

    def synchronize(self):
        _refuse_a_wait()
        _host.follow(self)


_host, _default = Stream(), Stream()  # what the host has waited for comes before all later work


class _Thread(threading.local):
    stream, capture, refuses_waits = _default, None, False


_thread = _Thread()


def current_stream(device=None):
    return _thread.stream


@contextmanager
def on_stream(stream):
    before, _thread.stream = _thread.stream, stream or _thread.stream
    try:
        yield
    finally:
        _thread.stream = before


def is_capturing():
    return _thread.capture is not None


def set_sync_debug_mode(mode):
    _thread.refuses_waits = mode in ("error", 2)


def get_sync_debug_mode():
    return 2 * _thread.refuses_waits


def _refuse_a_wait():
    if _thread.capture is not None:
        _thread.capture.failed = True
        raise RuntimeError("operation not permitted when stream is capturing")
    if _thread.refuses_waits:
        raise RuntimeError("called a synchronizing CUDA operation")


def wait_for(stream=None, kind="waits"):
    (stream or _thread.stream).record_event().synchronize()
    counts[kind] += 1


def synchronize(device=None):
    for stream in {_thread.stream, *(stream for stream, _ in list(_written.values()))}:
        wait_for(stream)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [each for part in value for each in tensors_in(part)] if isinstance(value, list | tuple) else []


def _addresses(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(tensors) if tensor.numel()}


def _order(read, written):
    stream = _thread.stream
    for address in read:
        writer, time = _written.get(address, (stream, 0))
        if writer is not stream and time > max(stream.after.get(writer, 0), _host.after.get(writer, 0)):
            frames = [frame for frame in traceback.extract_stack() if "simulated_cuda" not in frame.filename]
            races.append(
                [f"{frame.filename}:{frame.lineno}" for frame in frames if "/torch/" not in frame.filename][
                    -3:
                ]
            )
    _written.update(dict.fromkeys(written, (stream, next(_clock))))


def launch(function, inputs):
    """Runs `function`, which works on the host's tensors. `inputs` are those that stand for the device's."""
    outputs = function()
    if _thread.capture is not None:
        _thread.capture.launches.append((function, _addresses(inputs), outputs))
    else:
        counts["launches"] += 1
        _order(_addresses(inputs), _addresses(outputs))
    return outputs


@contextmanager
def on_the_host():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class Graph:
    def __init__(self):
        self.launches, self.failed = [], False

    def pool(self):
        return self.memory

    def finish(self):
        """A capture computes nothing, so what it has allocated holds no result yet."""
        self.read, self.written = set(), set()
        for _, read, outputs in self.launches:
            self.read |= read - self.written
            self.written |= _addresses(outputs)
            for output in tensors_in(outputs):
                if output.is_floating_point() and not _addresses(output) & read:
                    output.fill_(torch.nan)

    def replay(self):
        counts.update(replays=1, launches=len(self.launches))
        _order(self.read | self.written, self.written)
        with on_the_host():
            for function, _, outputs in self.launches:
                for old, new in zip(tensors_in(outputs), tensors_in(function()), strict=True):
                    old.copy_(new)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    counts["captures"] += 1
    before, _thread.stream, _thread.capture = _thread.stream, stream, graph
    graph.memory = pool or memory.Pool()
    try:
        with graph.memory.capturing():
            yield
    finally:
        _thread.capture = None
        if not graph.failed:  # as in torch, a capture that CUDA has invalidated leaves its stream current
            _thread.stream = before
    with on_the_host():
        graph.finish()
        _written.update(dict.fromkeys(graph.written, (_host, 0)))
