import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from hoifast import HoifastError, Pipeline, Request
from hoifast.loading.bundle import MINI
from hoifast_engines import cache, selection
from hoifast_engines.backends.pytorch import TorchBackend
from hoifast_engines.engine import Engine
from hoifast_engines.probes import probes, repeated
from tests.benchmarks.files import write_detector
from tests.engines.toys import CPU, networks_of
from tests.support.checkpoints import random_pipeline, random_xl_pipeline
from tests.support.compare import pixel_gap, random, relative_error
from tests.support.pipelines import PROMPT, load

if find_spec("openvino") is None:  # importing it directly would start its telemetry
    pytest.skip("OpenVINO is not installed", allow_module_level=True)

from hoifast_engines.backends.openvino import backend, operations
from hoifast_engines.backends.openvino.backend import OpenVinoBackend, Program
from hoifast_engines.backends.openvino.graph import Graph

pytestmark = pytest.mark.usefixtures("empty_cache")
OPENVINO = OpenVinoBackend()
OPS = OPENVINO.graph_ops
needs_bf16 = pytest.mark.skipif(torch.bfloat16 not in OPENVINO.dtypes, reason="this CPU has no bf16")
in_both_precisions = pytest.mark.parametrize(
    ("dtype", "limit"), [("fp32", 2e-5), pytest.param("bf16", 4e-2, marks=needs_bf16)]
)


def on_openvino(function, *inputs):
    return Program(lambda *symbols: (function(*symbols),), inputs)(*inputs)[0]


@pytest.fixture
def graphs(monkeypatch):
    """The shape of the first input of each graph that is made."""
    shapes = []

    def counted(network, inputs, changing):
        shapes.append(tuple(inputs[0].shape))
        return Graph(network, inputs, changing)

    monkeypatch.setattr(backend, "Graph", counted)
    return shapes


def convolution_error(dtype, batch, height, width, channels, kernel, stride, padding):
    x = random(batch, height, width, channels, dtype=dtype, device=CPU)
    weight = random(channels + 8, channels, kernel, kernel, device=CPU).to(
        dtype, memory_format=torch.channels_last
    )
    expected = F.conv2d(x.permute(0, 3, 1, 2).float(), weight.float(), None, stride, padding)
    actual = on_openvino(lambda x: OPS.convolution(x, weight, stride, padding), x)
    return relative_error(actual, expected.permute(0, 2, 3, 1))


@given(
    batch=st.integers(1, 3),
    height=st.integers(12, 40),
    width=st.integers(12, 40),
    channels=st.sampled_from([8, 64]),
    form=st.sampled_from([(3, 1, 1), (2, 1, 1), (3, 2, 1), (3, 2, 0)]),
)
@example(batch=3, height=67, width=70, channels=128, form=(3, 1, 1))  # several bands, across images
@example(batch=8, height=5, width=7, channels=64, form=(3, 1, 1))  # small maps, but many
@example(batch=2, height=7, width=9, channels=352, form=(3, 1, 1))  # these two as one matmul
@example(batch=2, height=9, width=8, channels=352, form=(3, 2, 0))
def test_every_form_of_convolution_equals_pytorchs(batch, height, width, channels, form):
    assert convolution_error(torch.float32, batch, height, width, channels, *form) < 1e-5


@needs_bf16
@pytest.mark.parametrize("kernel", [2, 3])
def test_winograd_in_bf16_rounds_little_more_than_the_result_itself(kernel):
    assert convolution_error(torch.bfloat16, 1, 17, 18, 256, kernel, 1, 1) < 8e-3


@needs_bf16
@pytest.mark.parametrize("width", [8, 40, 48])
def test_self_attention_in_bf16_is_scaled_by_the_heads_own_width(width):
    maps = random(3, 2, 70, 2 * width, dtype=torch.bfloat16, device=CPU)
    query, key, value = maps.float().unflatten(3, (2, width)).transpose(2, 3)
    expected = ((query @ key.mT / width**0.5).softmax(-1) @ value).transpose(1, 2).flatten(2)
    assert relative_error(on_openvino(lambda *each: OPS.attention(*each, 2), *maps), expected) < 1e-2


def test_group_norm_is_exact_beside_a_large_mean():
    x, skip = 300 + random(2, 5, 6, 8, device=CPU), 300 + random(2, 5, 6, 4, device=CPU)
    shift, (weight, bias) = random(2, 12, device=CPU), random(2, 12, seed=1, device=CPU)
    summed = (torch.cat([x, skip], -1).double() + shift[:, None, None]).permute(0, 3, 1, 2)
    expected = F.silu(F.group_norm(summed, 4, weight.double(), bias.double())).permute(0, 2, 3, 1)
    actual = on_openvino(lambda *maps: OPS.group_norm(*maps, weight, bias, 4, 1e-5, True), x, skip, shift)
    assert relative_error(actual, expected) < 2e-4


def test_graphs_read_large_weights_in_place_and_share_the_transformed_ones():
    matrix, kernel = random(512, 512, device=CPU), random(128, 128, 3, 3, device=CPU)
    x = random(3, 512, device=CPU)
    program = Program(lambda x: (F.linear(x, matrix),), [x])
    matrix.neg_()
    assert relative_error(program(x)[0], x @ matrix.T) < 1e-5

    first, second = (
        Graph(lambda x: (OPS.convolution(x, kernel, 1, 1),), [torch.empty(rows, side, 16, 128)]).weights
        for rows, side in [(1, 16), (2, 24)]
    )
    assert [weight.data_ptr() for weight in first] == [weight.data_ptr() for weight in second] != []


def test_a_winograd_convolution_follows_its_weight():
    own, x = OpenVinoBackend(), random(1, 16, 16, 128, device=CPU)
    kernel = random(128, 128, 3, 3, device=CPU).to(memory_format=torch.channels_last)
    own.expect_changes([kernel])
    program = Program(lambda x: (own.graph_ops.convolution(x, kernel, 1, 1),), [x], own.changing)
    (before,) = program(x)
    kernel.neg_()
    own.weights_changed()
    assert relative_error(program(x)[0], -before) < 1e-6


@pytest.mark.parametrize("family", [random_pipeline, random_xl_pipeline])
def test_weights_that_were_announced_change_with_no_new_graph(family, graphs):
    networks, own = networks_of(family()), OpenVinoBackend()
    own.expect_changes(networks.unet.buffers())
    engine = Engine(networks, own)
    inputs = probes(engine)["unet"]
    (before,) = engine.unet(*inputs)
    for weight in networks.unet.buffers():
        weight.mul_(1 + 0.2 * random(*weight.shape, device=CPU))
    own.weights_changed()
    (expected,) = networks.unet(*inputs)
    assert relative_error(engine.unet(*inputs)[0], expected) < 2e-5 < 0.1 < relative_error(before, expected)
    assert len(graphs) == 1


def assert_runners_equal_torchs(networks, size, limit, names):
    ours, reference = Engine(networks, OpenVinoBackend()), Engine(networks, TorchBackend())
    inputs = probes(reference, size)
    inputs["salient_unet"] = inputs["unet"]
    for name in names:
        batch = [x + 0.1 * random(*x.shape, dtype=x.dtype, device=CPU) for x in repeated(inputs[name], 2)]
        for pair in zip(getattr(ours, name)(*batch), getattr(reference, name)(*batch), strict=True):
            assert relative_error(*pair) < limit, name


@in_both_precisions
def test_networks_equal_torchs_at_an_odd_latent_size(stock, dtype, limit):
    names = "salient_unet", "decoder", "encoder"
    assert_runners_equal_torchs(networks_of(stock, dtype=selection.DTYPES[dtype]), (72, 56), limit, names)


def test_sdxl_equals_torchs():
    stock = random_xl_pipeline()
    assert_runners_equal_torchs(networks_of(stock), None, 2e-5, ["unet"])


@in_both_precisions
def test_inpainting_with_an_adapter_equals_torchs(tiny_inpainting, dtype, limit):
    model, adapter = tiny_inpainting[:2]
    networks = load(model, adapter=adapter, dtype=dtype, safety_checker=False).models.primary.engine.networks
    names = "controlled_unet", "object_attention", "mask_embedding"
    assert_runners_equal_torchs(networks, None, limit, names)


def test_images_equal_torchs_and_a_second_start_compares_nothing(small_folder, monkeypatch):
    def work(engine):
        requests = Request.batch([PROMPT, "a cup", ""], seed=1, steps=4, rounds=1, method="pibg")
        return load(small_folder, engine=engine).generate_many(requests)

    expected, results = work("torch"), work("openvino")
    assert all(len(result.rounds) == 2 for result in results)
    assert max(pixel_gap(a.image, b.image) for a, b in zip(results, expected, strict=True)) <= 1
    assert {result.to_json()["engine"] for result in results} == {"openvino"}
    assert sum(entry.size for entry in cache.entries()) == 0
    monkeypatch.setattr(backend, "compare", None)
    assert [pixel_gap(a.image, b.image) for a, b in zip(work("openvino"), results, strict=True)] == [0] * 3


def test_a_warmed_pipeline_runs_other_sizes_on_torch(small_folder, graphs):
    pipe, plain = (
        load(small_folder, engine="openvino", safety_checker=False),
        load(small_folder, engine="torch"),
    )
    pipe.warmup(tasks=["generate"])
    assert graphs
    graphs.clear()
    for options in {"width": 24, "height": 32}, {"method": "sag"}, {}:
        images = (each.generate(PROMPT, seed=0, steps=2, **options).image for each in (pipe, plain))
        assert pixel_gap(*images) <= 1
    assert graphs == []


def test_auto_takes_openvino_for_large_models_only(small_folder, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert Pipeline.load("mini", device="cpu").engine == "torch"
    monkeypatch.setattr(selection, "FULL_SIZE", 1000)
    monkeypatch.setattr(selection, "OPENVINO_ROOM", 0)
    assert load(small_folder).engine == "openvino"
    assert load(small_folder, dtype="fp16").engine == "torch"
    with monkeypatch.context() as small_machine:
        small_machine.setattr(selection, "OPENVINO_ROOM", 10**15)
        assert load(small_folder).engine == "torch"
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert load(small_folder).engine == "torch"


def test_auto_is_bf16_for_a_large_model_where_the_processor_and_the_engine_have_it(small_folder, monkeypatch):
    def chosen(**options):
        return load(small_folder, **options).models.primary.origin.dtype

    monkeypatch.setattr(backend.ov.Core, "get_property", lambda *_: ["FP32", "BF16"])
    assert chosen() == "fp32"
    monkeypatch.setattr(selection, "FULL_SIZE", 1000)
    assert [chosen(), chosen(engine="torch"), chosen(engine="onnx")] == ["bf16", "bf16", "fp32"]
    assert chosen(dtype="fp32") == "fp32"
    monkeypatch.setattr(backend.ov.Core, "get_property", lambda *_: ["FP32", "INT8"])
    assert chosen() == "fp32"


def test_bf16_on_a_processor_without_it_says_at_once_that_it_is_slow(small_folder, monkeypatch, caplog):
    """As when a picture from another machine is repeated."""
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(backend.ov.Core, "get_property", lambda *_: ["FP32"])
    monkeypatch.setattr(selection, "FULL_SIZE", 1000)
    monkeypatch.setattr(selection, "OPENVINO_ROOM", 0)
    assert load(small_folder).engine == "openvino" and "slower" not in caplog.text
    origin = load(small_folder, dtype="bf16").models.primary.origin
    assert (origin.engine, origin.dtype) == ("torch", "bf16")
    assert "several times slower than fp32" in caplog.text


def test_the_default_detector_is_offered_to_the_engine(small_folder, tmp_path, monkeypatch):
    offered = []
    monkeypatch.setattr(
        OpenVinoBackend, "convert", lambda self, name, part, example: offered.append(name) or part
    )
    write_detector(weights := tmp_path / "detector.safetensors")
    load(
        small_folder, engine="openvino", detector=weights, pose_model=MINI / "pose.onnx"
    ).models.perceiver.load()
    assert len(offered) == 3


def test_a_wrong_graph_fails_if_named_and_gives_way_under_auto(small_folder, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(selection, "FULL_SIZE", 1000)
    monkeypatch.setattr(selection, "OPENVINO_ROOM", 0)
    monkeypatch.setattr(operations, "geglu", lambda *given: operations.REFERENCE.geglu(*given) * 9)
    options = {"seed": 0, "steps": 2, "rounds": 0}
    exact = partial(load, small_folder, dtype="fp32")
    with pytest.raises(HoifastError, match=r"differs from the torch engine.*U-Net at 16x16"):
        exact(engine="openvino").generate(PROMPT, **options)
    result = exact().generate(PROMPT, **options)
    assert pixel_gap(result.image, exact(engine="torch").generate(PROMPT, **options).image) <= 1
    assert sum("U-Net at 16x16, batch 1x2 runs on torch" in note for note in result.warnings) == 1


# It stands in for OpenVINO's telemetry package, and prints what that would be asked to send.
SPY = """
class Telemetry:
    def __init__(self, *args, **options):
        pass

    def send_event(self, *event):
        print("sent", event)
"""


def test_no_telemetry_is_sent(tmp_path):
    (tmp_path / "openvino_telemetry").mkdir()
    (tmp_path / "openvino_telemetry/__init__.py").write_text(SPY)
    (tmp_path / "openvino_telemetry/backend.py").write_text("backend_ga4 = None")

    def printed(script):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert "sent" in printed("import openvino")
    script = """
import sys
from hoifast_engines.backends.openvino.library import CORE, opset, ov
x = opset.parameter([1], ov.Type.f32)
print(CORE.compile_model(ov.Model([opset.exp(x)], [x]), "CPU")(ov.Tensor(ov.Type.f32, [1]))[0].shape)
print([name for name in sys.modules if name.startswith("openvino_telemetry")])
"""
    assert printed(script) == "(1,)\n[]\n"


def test_a_signal_is_handled_after_engines_are_freed_in_any_order():
    script = """
import signal
from hoifast_engines.backends.openvino.backend import OpenVinoBackend
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
first, second = OpenVinoBackend(), OpenVinoBackend()
del first, second
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "handled\n"
