"""The `trt` engine itself, wherever TensorRT and a GPU that it supports are present."""

import pytest
import torch

from hoifast import Request
from hoifast.perception.pose import PoseModel
from hoifast_engines import cache
from hoifast_engines.probes import probes
from tests.support.compare import DEVICE, psnr, random, relative_error
from tests.support.pipelines import PROMPT, load
from tests.support.rtmpose import export_rtmpose, needs_mmpose

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_tensorrt")]


@pytest.fixture
def on_trt(tiny_folder, empty_cache):
    """It outlives the test's use of its engine: a pipeline that is dropped stops its builds."""
    with load(tiny_folder, engine="trt", device=DEVICE) as pipe:
        yield pipe


@pytest.mark.parametrize(("dtype", "decibels"), [("fp32", 40), ("fp16", 30)])
@pytest.mark.parametrize("options", [{}, {"method": "sag"}, {"inversion": "null-text"}], ids=str)
def test_images_are_close_to_the_torch_engines(tiny_folder, dtype, decibels, options):
    rounds = 0 if options.get("method") else 1
    requests = Request.batch(
        [PROMPT, "a cup", ""], seed=1, steps=4, rounds=rounds, **{"method": "pibg"} | options
    )
    pipes = (load(tiny_folder, engine=engine, device=DEVICE, dtype=dtype) for engine in ("trt", "torch"))
    results, expected = (pipe.generate_many(requests) for pipe in pipes)
    for result, reference in zip(results, expected, strict=True):
        assert psnr(result.rounds[-1].image, reference.rounds[-1].image) > decibels


def test_a_replay_repeats_and_never_waits_for_the_host(on_trt):
    engine = on_trt.models.primary.engine
    with engine.exclusive():
        inputs = probes(engine)
        engine.unet(*inputs["unet"])
        engine.decoder(*inputs["decoder"])  # it uses the same scratch memory, and may move it
        (first,) = engine.unet(*inputs["unet"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.decoder(*inputs["decoder"])
            (second,) = engine.unet(*inputs["unet"])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first, second)
    assert engine.networks.unet.entry.weight.is_cpu


def test_auto_goes_by_the_timing(tiny_folder, on_trt):
    on_trt.build_engines(pose=False)
    (timing,) = filter(None, (entry.recall("timing") for entry in cache.entries()))
    assert (load(tiny_folder, device=DEVICE).engine == "trt") == (timing["seconds"] < timing["against"])


@needs_mmpose
def test_rtmpose_matches_onnx_runtime(on_trt, tmp_path):
    path, crops = export_rtmpose(tmp_path / "rtmpose.onnx"), random(5, 3, 256, 192).cpu()
    with on_trt.models.primary.engine.exclusive():
        outputs = PoseModel.load(path, adopt=on_trt.models.primary.engine.backend.adopt).network(crops)
        assert max(map(relative_error, outputs, PoseModel.load(path).network(crops))) < 5e-3
