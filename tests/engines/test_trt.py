"""The `trt` engine without a GPU: TensorRT-RTX builds every graph, and `stand_in` runs it."""

import logging
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from hoifast import Request
from hoifast.perception.pose import PoseModel
from hoifast_engines import cache, selection
from hoifast_engines.backends.trt import builder, library
from hoifast_engines.backends.trt.backend import TrtBackend
from hoifast_engines.digests import Weights
from hoifast_engines.engine import Engine
from hoifast_engines.errors import EngineError
from hoifast_engines.probes import REPEATS, WARM_UPS, probes, step_seconds
from tests.engines import stand_in
from tests.engines.toys import CPU, Mixer, Skewed, mixer_inputs, mixer_usage, weights_in
from tests.perception import toys
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT, load
from tests.support.rtmpose import export_rtmpose, needs_mmpose, random_rtmpose

pytestmark = [
    pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs tensorrt-rtx"),
    pytest.mark.usefixtures("empty_cache", "exports"),
]


@pytest.fixture
def gpu(monkeypatch):
    gpu = stand_in.Gpu(monkeypatch)
    monkeypatch.setattr(TrtBackend, "on", lambda device: TrtBackend(gpu.library, device, 10**9))
    monkeypatch.setattr(TrtBackend, "largest_bucket", 2)
    return gpu


def test_built_engines_give_the_torch_engines_image_and_auto_takes_them_if_faster(
    gpu, small_folder, exports, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "hoifast_engines")
    pipe, stock = load(small_folder, engine="trt"), load(small_folder, engine="torch")
    rival, request = stock.models.primary.engine, Request(PROMPT, seed=1, steps=3, rounds=1)

    def race(**seconds):
        monkeypatch.setattr(selection, "step_seconds", lambda engine: seconds[engine.name])
        pipe.build_engines(pose=False)
        return selection.timed_faster(rival)

    pairs = zip(pipe.generate(request).rounds, stock.generate(request).rounds, strict=True)
    assert max(pixel_gap(mine.image, theirs.image) for mine, theirs in pairs) <= 1
    assert selection.timed_faster(rival) is None
    assert race(trt=2, torch=1) is None
    automatic = race(trt=1, torch=2)
    assert automatic.name == "trt" and "timed faster than torch" in caplog.text
    assert exports == ["U-Net", "VAE decoder", "VAE encoder"] and len(gpu.built) == 3

    with automatic.exclusive():
        runs = len(gpu.scratch_used)
        other_size = probes(automatic, (32, 16))["unet"]
        torch.testing.assert_close(automatic.unet(*other_size), rival.unet(*other_size))
        assert len(gpu.scratch_used) == runs
        automatic.unet(*probes(automatic)["unet"])
        assert len(gpu.scratch_used) > runs
    with monkeypatch.context() as upgrade:
        upgrade.setattr(gpu.library, "title", "TensorRT-RTX 99")
        assert selection.timed_faster(rival) is None
    entry = next(entry for entry in cache.entries() if entry.cache_key["network"].startswith("U-Net"))
    (entry.folder / builder.PLAN).unlink()
    assert selection.timed_faster(rival) is None
    assert len(exports) == len(gpu.built) == 3


def test_fp16_graphs_build_and_pass_their_comparison(gpu, small_folder):
    pipe = load(small_folder, engine="trt", dtype="fp16")  # a dropped one would stop its builds
    engine = pipe.models.primary.engine
    with engine.exclusive():
        inputs = probes(engine, (18, 14))  # odd sides upsample in another way
        outputs, saliency = engine.salient_unet(*inputs["unet"])
        engine.decoder(*inputs["decoder"])
        engine.encoder(*inputs["encoder"])
    assert (outputs.shape, saliency.shape) == ((1, 2, 7, 9, 4), (1, 2, 4, 5))
    worst = [max(entry.recall("verdict").values()) for entry in cache.entries() if entry.size]
    assert len(worst) == 3 and all(0 < error < 5e-3 for error in worst)


def test_compiled_weights_stay_on_the_host_until_gradients_are_needed(gpu, small_folder):
    networks = load(small_folder).models.primary.engine.networks
    networks.device = torch.device("meta")  # it stands for the GPU
    engine = Engine(networks, TrtBackend.on(CPU))
    assert engine.differentiable_unet().entry.weight.is_meta
    assert engine.differentiable_unet() is engine.differentiable_unet()
    assert engine.networks.unet.entry.weight.is_cpu


def test_profiles_share_their_weights(gpu):
    network = Mixer(width=2048)
    backend = TrtBackend.on(CPU)
    backend.largest_bucket = 4
    backend.runner(network, mixer_usage(Weights()))(*mixer_inputs(6, 1, width=2048))
    (entry,) = cache.entries()
    assert len(entry.cache_key["profiles"]) == 6
    assert 0.9 < entry.size / network.weight.nbytes < 1.2


def test_large_batches_are_built_when_one_comes_and_never_after_a_warm_up(gpu, tmp_path):
    def profiles_after(*batches, warmed=False):
        backend = TrtBackend.on(CPU)
        backend.largest_bucket, backend.warmed = 4, warmed
        runner = backend.runner(Mixer(), mixer_usage(weights))
        for rows in batches:
            inputs = mixer_inputs(rows, 2)
            torch.testing.assert_close(runner(*inputs), Mixer()(*inputs))
        return sorted(len(entry.cache_key["profiles"]) for entry in cache.entries())

    weights = weights_in(tmp_path / "weights", b"mixer")
    assert profiles_after(1, warmed=True) == [] and not gpu.scratch_used
    assert profiles_after(1, 5) == [4]
    runs = len(gpu.scratch_used)
    assert (
        profiles_after(8, warmed=True) == [4] and len(gpu.scratch_used) == runs + 1 + 4
    )  # a warm-up, and 4 of 2
    assert profiles_after(1, 8) == [4, 6]
    runs = len(gpu.scratch_used)
    assert profiles_after(1, 4) == [4, 6] and len(gpu.scratch_used) == runs + 2 + 2  # 4 rows in one run


@pytest.mark.parametrize(("stored", "after"), [(None, b"+"), (b"++", b"+++"), (b"damaged", b"+")])
def test_a_build_adds_to_the_stored_timing_cache(gpu, tmp_path, stored, after):
    gpu.library.rtx = False
    path = TrtBackend.on(CPU)._timings()
    if stored:
        path.write_bytes(stored)
    config = stand_in.BuilderConfig()
    with builder._timing_cache(config, path):
        config.get_timing_cache().content += b"+"
    assert TrtBackend.on(CPU)._timings().read_bytes() == after


@pytest.mark.parametrize(("rtx", "capturable"), [(False, True), (True, True), (True, False)])
def test_engines_share_one_scratch_block_and_follow_it_when_it_grows(gpu, rtx, capturable):
    gpu.library.rtx, gpu.capturable = rtx, capturable
    backend = TrtBackend.on(CPU)
    runner = backend.runner(Mixer(), mixer_usage(Weights()))
    for rows, prompts, tokens in (3, 2, 3), (1, 1, 4), (2, 1, 3), (3, 2, 3):
        inputs = mixer_inputs(rows, prompts, tokens)
        torch.testing.assert_close(runner(*inputs), Mixer()(*inputs))
        assert gpu.scratch_used[-1] == backend.scratch.block.data_ptr()
    captures = gpu.captures
    runner(*inputs)
    assert gpu.captures == captures and bool(captures) == capturable


def test_the_comparison_leaves_no_large_batch_behind(gpu):
    backend = TrtBackend.on(CPU)
    runner = backend.runner(Mixer(), mixer_usage(Weights()))
    runner(*mixer_inputs(1, 1))
    alone = len(backend.scratch.block)
    runner(*mixer_inputs(2, 2))
    assert 0 < alone < len(backend.scratch.block)


def test_a_failed_launch_is_an_error(gpu):
    gpu.works = False
    with pytest.raises(EngineError, match="could not run an engine"):
        TrtBackend.on(CPU).runner(Mixer(), mixer_usage(Weights()))(*mixer_inputs(1, 1))


@pytest.mark.parametrize("batch", [None, 2])
def test_a_pose_model_runs_under_trt_and_follows_its_file(gpu, tmp_path, batch):
    crops = torch.randn(5, 3, 64, 48)
    for builds, size in enumerate([(64, 48), (32, 48)], 1):
        path = toys.export(toys.Brightest(), tmp_path / "pose.onnx", size, batch)
        model = PoseModel.load(path, adopt=TrtBackend.on(CPU).adopt)
        runs, inputs = len(gpu.scratch_used), crops[:, :, : size[0]]
        torch.testing.assert_close(model.network(inputs), toys.Brightest()(inputs))
        assert len(gpu.built) == builds and len(gpu.scratch_used) > runs


@needs_mmpose
@pytest.mark.usefixtures("recwarn")  # mmpose warns, and resets any filter
def test_rtmpose_builds_for_a_pipeline(gpu, small_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(TrtBackend, "IMPORTED_BUCKETS", (1, 2))
    pose = export_rtmpose(tmp_path / "rtmpose.onnx", random_rtmpose("t"))
    segmenter = toys.export(toys.NearestColour(), tmp_path / "segmenter.onnx", labels=toys.COLOURS)
    with load(small_folder, engine="trt", pose_model=pose, detector=segmenter) as pipe:
        pipe.models.perceiver.load()
    (entry,) = (entry for entry in cache.entries() if entry.cache_key["network"] == "pose model")
    assert entry.size > pose.stat().st_size / 2 and len(entry.recall("verdict")) == 2


def test_a_graph_that_tensorrt_refuses_is_one_line_and_no_noise(tmp_path, capfd):
    path = toys.export(toys.Brightest(), tmp_path / "pose.onnx")
    path.write_bytes(path.read_bytes().replace(b"ReduceMax", b"ReduceOdd"))
    with pytest.raises(EngineError, match=r"could not read pose\.onnx \(.+\)") as refusal:
        builder.build(library.load("tensorrt_rtx"), path, [((1, 3, 64, 48),)], tmp_path, CPU)
    assert "\n" not in str(refusal.value) and "no reason" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_a_build_reports_progress_and_stops_at_ctrl_c_or_on_closing(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hoifast_engines")
    path = toys.export(toys.Brightest(), tmp_path / "pose.onnx")
    arguments = library.load("tensorrt_rtx"), path, [((n, 3, 64, 48),) for n in (1, 2, 4)], tmp_path, CPU

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "wait", interrupt)
        builder.build(*arguments)
    (closing := threading.Event()).set()
    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(builder, "wait", lambda *_: SimpleNamespace(done=False))
        builder.build(*arguments, closing)
    assert not (tmp_path / builder.PLAN).exists()
    monkeypatch.setattr(builder, "REPORT_SECONDS", 0.001)
    builder.build(*arguments)
    assert "has been at it for" in caplog.text and (tmp_path / builder.PLAN).exists()


def test_a_step_is_timed_on_a_pair_and_two_degraded_latents(small_folder):
    backend = Skewed()
    assert step_seconds(Engine(load(small_folder).models.primary.engine.networks, backend)) > 0
    assert backend.calls == 2 * (WARM_UPS + REPEATS)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (stand_in.Context, "IExecutionContext"),
        (stand_in.Engine, "ICudaEngine"),
        (stand_in.BuilderConfig, "IBuilderConfig"),
        (stand_in.RuntimeConfig, "IRuntimeConfig"),
    ],
)
def test_the_stand_in_offers_only_what_the_bindings_do(mine, theirs):
    offered = {name for name in vars(mine) if not name.startswith("_")} - {"compute"}
    assert offered <= set(dir(getattr(library.load("tensorrt_rtx").api, theirs)))
