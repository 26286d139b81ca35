"""The first-use comparison, and the choices that follow from it."""

import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from hoifast_engines import graph_spec, selection
from hoifast_engines.backends.pytorch import TorchBackend
from hoifast_engines.digests import Weights
from hoifast_engines.engine import Engine
from hoifast_engines.errors import EngineError
from hoifast_engines.verification import GraphCheck, verify
from hoifast_kernels.operations import REFERENCE
from tests.engines.toys import Mixer, Skewed, mixer_inputs, mixer_usage, networks_of, weights_in

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def networks(stock, tmp_path):
    return networks_of(stock, weights_in(tmp_path / "model", b"weights"))


def verified(networks, backend):
    return verify(Engine(networks, backend), Engine(networks, TorchBackend()))


def test_a_close_engine_passes_with_its_figures(networks):
    errors = verified(networks, Skewed(1.001))
    parts = "U-Net", "U-Net with lone prompts", "VAE decoder", "VAE encoder"
    assert [errors[part] for part in parts] == pytest.approx([1e-3] * 4, rel=0.01)
    assert errors["guided update"] == 0


@pytest.mark.parametrize(("factor", "figure"), [(1.02, "2.0e-02"), (math.nan, "nan")])
def test_a_wrong_engine_is_refused_every_time_with_the_figures(networks, factor, figure):
    for _ in range(2):
        with pytest.raises(EngineError, match=f"U-Net by {figure}, over 5e-03;.* VAE encoder by {figure}"):
            verified(networks, Skewed(factor))


@pytest.mark.parametrize(
    ("name", "part"), [("degrade", "degraded latents"), ("attention_masks", "attention masks")]
)
def test_a_wrong_guidance_kernel_is_refused(networks, name, part):
    backend = Skewed()
    backend.ops = replace(REFERENCE, **{name: lambda *inputs: getattr(REFERENCE, name)(*inputs).flip(2)})
    with pytest.raises(EngineError, match=rf"\({part} by"):
        verified(networks, backend)


@pytest.mark.parametrize("change", [None, "weights", "dtype", "code", "triton", "hardware", "instructions"])
def test_a_verdict_holds_until_something_changes(stock, networks, tmp_path, monkeypatch, change):
    verified(networks, Skewed())
    weights = weights_in(tmp_path / "model", b"WEIGHTS" if change == "weights" else None)
    if change in ("code", "triton"):
        monkeypatch.setitem(graph_spec.software(), change, "another")
    if change == "hardware":
        monkeypatch.setattr(graph_spec.platform, "machine", lambda: "another")
    if change == "instructions":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    backend = Skewed()
    verified(networks_of(stock, weights, torch.float16 if change == "dtype" else torch.float32), backend)
    assert bool(backend.calls) == (change is not None)


def test_auto_gives_way_where_triton_cannot_compile_although_a_pass_is_stored(networks):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    verified(networks, Skewed())
    backend, notes = Skewed(), []
    backend.ops = replace(REFERENCE, degrade=fail)
    assert selection.prepare(networks, backend, named=False, warn=notes.append).name == "torch"
    assert "C compiler" in notes[0]


def test_auto_gives_way_where_the_comparison_does_not_fit_in_memory(networks, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(networks.decoder, "forward", refuse)
    assert selection.prepare(networks, Skewed(), named=False, warn=(notes := []).append).name == "torch"
    assert "out of memory" in notes[0]


def test_no_engine_is_blamed_for_a_network_that_overflows_on_torch_too(networks):
    networks.decoder.bias.fill_(math.inf)
    assert verified(networks, Skewed(1.001))["U-Net"] > 0


@pytest.mark.parametrize(
    ("engine", "dtype", "factor", "passes"),
    [
        ("trt", torch.float16, 1.02, True),
        ("trt", torch.float16, 1.05, False),
        ("trt", torch.float32, 1.02, False),
        ("onnx", torch.float16, 1.02, False),
    ],
)
def test_only_tensorrt_in_fp16_gets_room_for_accumulating_in_fp16(engine, dtype, factor, passes):
    network = Mixer()
    check = GraphCheck(network, mixer_usage(Weights(), dtype=dtype), [rows[0] for rows in mixer_inputs(1, 1)])
    with nullcontext() if passes else pytest.raises(EngineError, match="differs"):
        assert check.check(lambda *inputs: [factor * output for output in network(*inputs)], engine)


def test_each_model_of_gpu_has_its_own_cache_key(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: ["H100", "A100", "H100"][device.index])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    weights = Weights()
    first, other, twin = (
        graph_spec.cache_key("trt", weights, torch.float16, torch.device("cuda", i)) for i in range(3)
    )
    assert first == twin != other


def test_a_cache_that_cannot_be_written_does_not_stop_the_comparison(networks, tmp_path, monkeypatch):
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "model"))  # a file
    assert verified(networks, Skewed())["U-Net"] == 0


def test_a_named_engine_fails_where_auto_gives_way(networks):
    notes = []
    with pytest.raises(EngineError, match="differs"):
        selection.prepare(networks, Skewed(2), named=True, warn=notes.append)
    assert selection.prepare(networks, Skewed(1.02), named=False, warn=notes.append).name == "torch"
    assert selection.prepare(networks, Skewed(), named=False, warn=notes.append).name == "triton"
    (note,) = notes
    assert note.startswith("using the torch engine") and "U-Net by 2.0e-02" in note


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        (lambda first, second: (first.roll(1, 0), second), ["4x2", "4x1", "2x2", "2x1"]),
        (lambda first, second: (first.roll(1, 1), second), ["4x2", "2x2", "1x2"]),
        (lambda first, second: (first, second * (math.nan if len(second) == 2 else 1)), ["2x2", "2x1"]),
    ],
    ids=["rows mixed up", "prompts mixed up", "NaN in a second output"],
)
def test_a_graph_is_compared_in_every_profile(fault, wrong):
    network = Mixer()
    comparison = GraphCheck(network, mixer_usage(Weights()), [rows[0] for rows in mixer_inputs(1, 1)])
    assert len(comparison.check(network, "trt")) == 6
    with pytest.raises(EngineError) as refusal:
        comparison.check(lambda *inputs: fault(*network(*inputs)), "trt")
    assert [part[:3] for part in str(refusal.value).split("batch ")[1:]] == wrong
