"""Every task on a GPU's path: CUDA graphs, fused operations and merged layers. The CPU is the oracle."""

import json
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from hoifast import Pipeline, Request
from hoifast.cli import main
from hoifast_engines import cache, live
from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.backends.pytorch import TritonBackend
from hoifast_engines.engine import Engine
from hoifast_engines.networks.lowering import Lowering
from hoifast_engines.networks.unet import UNet
from hoifast_engines.tuning import Tuner
from tests.cuda.conftest import sync_debug_mode
from tests.support.checkpoints import random_xl_pipeline
from tests.support.compare import DEVICE, psnr, random, relative_error
from tests.support.families import random_flux
from tests.support.loras import USUAL, random_lora
from tests.support.pipelines import PROMPT, load, load_stock
from tests.support.scenes import FixedDetector
from tests.training.conftest import base, command, scenes, train  # noqa: F401
from tools.mini.render.scene import render

pytestmark = pytest.mark.gpu
QUICK = {"seed": 0, "steps": 2}
PHOTO = render(0, size=96).image


@pytest.fixture(scope="module")
def exact(tiny_folder):
    with load(tiny_folder, device=DEVICE, dtype="fp32", safety_checker=False) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def pipe(tiny_folder):
    with load(tiny_folder, safety_checker=False) as pipeline:
        yield pipeline


def assert_close(result, expected, decibels=40):
    for entry, twin in zip(result.rounds, expected.rounds, strict=True):
        assert psnr(entry.image, twin.image) > decibels


def hoifast(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_merged_layers_give_the_outputs_of_diffusers(stock):
    source = stock.unet
    unet, x, text = UNet(Lowering(DEVICE, torch.float32), source), random(1, 4, 8, 8), random(2, 77, 16)
    merged = [layer for layer in unet.modules() if hasattr(layer, "exit")]
    assert merged and all(layer.exit.shape[1] == 5 * layer.exit.shape[0] for layer in merged)
    conditions = unet.conditioning.time(torch.tensor([500.0])), unet.conditioning.text(text[None])
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        (actual,) = unet(x.permute(0, 2, 3, 1).contiguous(), *conditions)
    expected = source(x.cpu().repeat(2, 1, 1, 1), 500, text.cpu()).sample
    assert relative_error(actual[0].permute(0, 3, 1, 2), expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"method": "pibg", "rounds": 2, "min_gain": -1, "sampler": "euler-a"},
        {"method": "resample", "candidates": 3, "resample_steps": 2},
        {"method": "sag", "rounds": 0, "width": 72, "sampler": "dpm++2m"},
        {"rounds": 0, "guidance_scale": 1, "negative_prompt": "x " * 90},
    ],
    ids=["pibg", "resample", "sag", "lone prompt"],
)
def test_generating_runs_its_rounds_on_the_device(exact, pipe, options):
    request = Request(PROMPT, **QUICK, **options)
    result = exact.generate(request)
    assert len(result.rounds) > min(1, result.request.rounds)
    assert_close(result, pipe.generate(request))


def test_a_batch_in_the_default_precision_repeats(on_gpu, pipe):
    requests = Request.batch([PROMPT], 3, **QUICK, method="pibg", rounds=1)
    results = on_gpu.generate_many(requests)
    assert_close(results[2], pipe.generate(requests[2]), 30)
    for result, again in zip(results, on_gpu.generate_many(requests), strict=True):
        assert result.rounds[-1].image.tobytes() == again.rounds[-1].image.tobytes()


@pytest.mark.parametrize(
    "options",
    [{"method": "pibg"}, {"resample_steps": 2, "boxes": [(8, 8, 60, 60)]}],
    ids=["pibg", "resample"],
)
def test_refining_runs_its_round_on_the_device(exact, pipe, options):
    results = [each.refine(PHOTO, PROMPT, **QUICK, rounds=1, **options) for each in (exact, pipe)]
    assert len(results[0].rounds) == 2
    assert_close(*results, 30)


def test_mixed_batches_match_the_cpu_through_padded_and_evicted_graphs(tiny_folder, pipe, monkeypatch):
    monkeypatch.setattr(TritonBackend, "GRAPHS", 2)
    requests = [
        *Request.batch([PROMPT], 3, **QUICK, rounds=1, method="pibg"),
        Request(PROMPT, seed=3, steps=3, rounds=0, width=72, height=40),
    ]
    with load(tiny_folder, device=DEVICE, dtype="fp32") as pipeline:
        for result, expected in zip(
            pipeline.generate_many(requests), pipe.generate_many(requests), strict=True
        ):
            assert_close(result, expected, 50)
        assert len(pipeline.models.primary.engine.unet.plans) == 2


def test_lora_sets_are_switched_with_no_wait_and_no_new_graph(tiny_folder, stock, tmp_path, monkeypatch):
    sets = {
        kind: random_lora(tmp_path / f"{kind}.safetensors", stock, 0, layers, kind=kind)
        for kind, layers in (("lora", USUAL), ("dora", "."))
    }
    request = Request(PROMPT, **QUICK, rounds=0)
    with load(tiny_folder, device=DEVICE, dtype="fp32", lora_sets=sets) as pipeline:
        plain = pipeline.generate(request).image
        monkeypatch.setattr(Engine, "activate", sync_debug_mode("error")(Engine.activate))
        for owner, name in (GraphCapturer, "__call__"), (Tuner, "_tune"):
            monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a switch should need nothing new"))
        for name, path in sets.items():
            result = pipeline.generate(request, lora_set=name)
            assert_close(result, load(tiny_folder, loras=[path]).generate(request), 50)
            assert psnr(result.image, plain) < 40
        assert pipeline.engine == "triton" and pipeline.generate(request).image.tobytes() == plain.tobytes()


def test_null_text_inversion_runs_on_the_device(on_gpu, races):
    result = on_gpu.generate(PROMPT, seed=0, steps=1, rounds=1, method="pibg", inversion="null-text")
    assert len(result.rounds) == 2
    races.clear()  # autograd's waits between streams are made in C++, where the simulation cannot see them


def test_inpainting_without_an_adapter_matches_the_cpu(exact, pipe):
    assert_close(*(each.inpaint(PHOTO, PROMPT, box=(8, 8, 60, 60), **QUICK) for each in (exact, pipe)))


def test_inpainting_with_an_adapter_matches_the_cpu(tiny_inpainting):
    model, adapter, _ = tiny_inpainting
    pipelines = [
        load(model, adapter=adapter, device=device, dtype="fp32", safety_checker=False)
        for device in (DEVICE, "cpu")
    ]
    for placement in "token", "prompt":
        options = {"object": "horse", "box": (8, 8, 80, 80), "placement": placement, **QUICK}
        assert_close(*(each.inpaint(PHOTO, PROMPT, **options) for each in pipelines))


def test_sdxl_matches_the_cpu(tmp_path):
    random_xl_pipeline().save_pretrained(tmp_path)
    request = Request(PROMPT, **QUICK, rounds=1, method="pibg")
    assert_close(*(load(tmp_path, device=device).generate(request) for device in (DEVICE, "cpu")), 30)


@pytest.mark.parametrize(("kind", "engine"), [("lowered", "triton"), ("FreeU", "torch"), ("FLUX", None)])
def test_a_live_pipeline_runs_on_the_engine_that_was_named(tiny_folder, monkeypatch, kind, engine):
    def made_on(device):
        stock = (random_flux() if kind == "FLUX" else load_stock(tiny_folder)).to(device)
        # A simulated weight is a tensor subclass, which would pass for a quantised one.
        monkeypatch.setattr(live, "nn", SimpleNamespace(Parameter=type(next(stock.vae.parameters()))))
        if kind == "FreeU":
            stock.enable_freeu(0.9, 0.2, 1.2, 1.4)
        with Pipeline.from_pipe(stock, detector=FixedDetector(), safety_checker=False) as pipeline:
            return pipeline.generate(PROMPT, **QUICK, method="resample", candidates=2, resample_steps=2)

    result = made_on(DEVICE)
    assert engine in (None, result.engine), result.warnings
    assert_close(result, made_on("cpu"), 30)


def test_the_server_gives_the_pipelines_picture(on_gpu, monkeypatch):
    pytest.importorskip("fastapi")
    from hoifast.server import create_app
    from tests.server.support import image_of, running

    monkeypatch.setattr(on_gpu, "warmup", lambda *_, **__: None)  # test_tuning.py has it
    with running(create_app(on_gpu)) as client:
        response = client.post("/v1/images/generations", json={"prompt": PROMPT, "rounds": 0, **QUICK})
    assert psnr(image_of(response), on_gpu.generate(PROMPT, rounds=0, **QUICK).image) > 60


@pytest.mark.usefixtures("empty_cache")
def test_sample_tunes_and_evaluate_scores(tiny_folder, tmp_path):
    options = "--model", tiny_folder, "--category", "ride:horse", "--method", "plain", "--no-safety-checker"
    hoifast("sample", *options, "-n", 1, "--steps", 2, "-o", tmp_path / "run")
    assert any(entry.recall("choices") for entry in cache.entries())
    (picture,) = (tmp_path / "run").rglob("*.png")
    assert Image.open(picture).size == (64, 64)
    pytest.importorskip("torch_fidelity")
    assert json.loads(
        hoifast("evaluate", tmp_path / "run", "--model", "mini", "--json", "-o", tmp_path / "report")
    )


@pytest.mark.usefixtures("empty_cache")
def test_an_adapter_trained_on_the_device_can_synthesize(train, base, scenes, tmp_path, races):  # noqa: F811
    pytest.importorskip("peft")
    adapter, run = tmp_path / "adapter", ("--device", "cuda", "--steps", 1, "--batch-size", 1)
    train("controlnet", *run, "-o", adapter)
    train("lora", *run, "--adapter", adapter)
    races.clear()  # as above
    assert (adapter / "lora" / "adapter_model.safetensors").is_file()
    data = "--annotations", scenes / "trainval_hico.json", "--images", scenes / "images"
    options = "--model", "mini", "--steps", 6, "--batch-size", 1, "--count", 1, "--json"
    assert json.loads(hoifast("synthesize", *data, *options, "-o", tmp_path / "made"))
    assert any(entry.recall("choices") for entry in cache.entries())
