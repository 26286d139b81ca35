"""The `trt` engine itself, wherever TensorRT and a GPU that it supports are present."""

import pytest
import torch

from hoifast import Request
from hoifast.perception.pose import PoseModel
from hoifast_engines import cache, selection
from hoifast_engines.errors import EngineError
from hoifast_engines.probes import probes
from hoifast_engines.trt import library
from tests.support.compare import DEVICE, random, relative_error
from tests.support.pipelines import PROMPT, load
from tests.support.rtmpose import export_rtmpose, needs_mmpose
from tools.mini.rounds import psnr

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_tensorrt():
    try:
        library.for_device(DEVICE)
    except EngineError as error:
        pytest.skip(str(error))


def pipelines(folder, dtype):
    return [load(folder, engine=engine, device=DEVICE, dtype=dtype) for engine in ("trt", "torch")]


@pytest.mark.parametrize(("dtype", "decibels"), [("fp32", 40), ("fp16", 30)])
@pytest.mark.parametrize("options", [{}, {"method": "sag"}, {"inversion": "null-text"}], ids=str)
def test_images_are_close_to_the_torch_engines(tiny_folder, dtype, decibels, options):
    rounds = 0 if options.get("method") else 1
    requests = Request.batch([PROMPT, "a cup", ""], seed=1, steps=4, rounds=rounds, **options)
    results, expected = (pipe.generate_many(requests) for pipe in pipelines(tiny_folder, dtype))
    for result, reference in zip(results, expected, strict=True):
        assert psnr(result.rounds[-1].image, reference.rounds[-1].image) > decibels


def test_a_replay_repeats_and_never_waits_for_the_host(tiny_folder):
    engine = pipelines(tiny_folder, "fp16")[0]._model.engine
    with engine.turn():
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


def test_auto_goes_by_the_timing(tiny_folder, empty_cache):
    pipelines(tiny_folder, "fp16")[0].build_engines(pose=False)
    (timing,) = filter(None, (entry.recall("timing") for entry in cache.entries()))
    assert (load(tiny_folder, device=DEVICE).engine == "trt") == (timing["seconds"] < timing["against"])


@needs_mmpose
def test_rtmpose_matches_onnx_runtime(tiny_folder, tmp_path):
    path, crops = export_rtmpose(tmp_path / "rtmpose.onnx"), random(5, 3, 256, 192).cpu()
    with pipelines(tiny_folder, "fp16")[0]._model.engine.turn():
        outputs = PoseModel.load(path, adopt=selection.choose_backend("trt", DEVICE).adopt).network(crops)
        assert max(map(relative_error, outputs, PoseModel.load(path).network(crops))) < 5e-3
