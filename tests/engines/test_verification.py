"""The first-use comparison, and the choices that follow from it."""

import math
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


def proven(networks, backend):
    return verify(Engine(networks, backend), Engine(networks, TorchBackend()))


def test_a_close_engine_passes_with_its_figures(networks):
    errors = proven(networks, Skewed(1.001))
    assert [errors["U-Net"], errors["VAE"]] == pytest.approx([1e-3, 1e-3], rel=0.01)
    assert errors["guided update"] == 0


@pytest.mark.parametrize(("factor", "figure"), [(1.02, "2.0e-02"), (math.nan, "nan")])
def test_a_wrong_engine_is_refused_every_time_with_the_figures(networks, factor, figure):
    for _ in range(2):
        with pytest.raises(EngineError, match=f"U-Net by {figure}, VAE by {figure}; the limit is 5e-03"):
            proven(networks, Skewed(factor))


@pytest.mark.parametrize(
    ("name", "part"), [("degrade", "degraded latents"), ("attention_masks", "attention masks")]
)
def test_a_wrong_guidance_kernel_is_refused(networks, name, part):
    backend = Skewed()
    backend.ops = replace(REFERENCE, **{name: lambda *inputs: getattr(REFERENCE, name)(*inputs).flip(2)})
    with pytest.raises(EngineError, match=rf"\({part} by"):
        proven(networks, backend)


@pytest.mark.parametrize("change", [None, "weights", "dtype", "code", "triton", "hardware"])
def test_a_verdict_holds_until_something_changes(stock, networks, tmp_path, monkeypatch, change):
    proven(networks, Skewed())
    weights = weights_in(tmp_path / "model", b"WEIGHTS" if change == "weights" else None)
    if change in ("code", "triton"):
        monkeypatch.setitem(graph_spec.software(), change, "another")
    if change == "hardware":
        monkeypatch.setattr(graph_spec.platform, "machine", lambda: "another")
    backend = Skewed()
    proven(networks_of(stock, weights, torch.float16 if change == "dtype" else torch.float32), backend)
    assert bool(backend.calls) == (change is not None)


def test_each_gpu_has_its_own_facts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: ["H100", "A100", "H100"][device.index])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    weights = Weights()
    first, other, twin = (
        graph_spec.cache_key("trt", weights, torch.float16, torch.device("cuda", i)) for i in range(3)
    )
    assert first == twin != other


def test_a_cache_that_cannot_be_written_does_not_stop_a_proof(networks, tmp_path, monkeypatch):
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "model"))  # a file
    assert proven(networks, Skewed())["U-Net"] == 0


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
    proof = GraphCheck(network, mixer_usage(Weights()), [rows[0] for rows in mixer_inputs(1, 1)])
    assert len(proof.check(network, "trt")) == 6
    with pytest.raises(EngineError) as refusal:
        proof.check(lambda *inputs: fault(*network(*inputs)), "trt")
    assert [part[:3] for part in str(refusal.value).split("batch ")[1:]] == wrong
