import gc
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from hoifast import HoifastError, InputError, Pipeline, Request
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT, load, load_stock
from tests.support.plain import SCHEDULERS

MIXED = [
    Request(PROMPT, seed=1, steps=5, rounds=2, min_gain=-1, method="pibg"),
    Request("a dog", seed=2, steps=3, rounds=0, sampler="euler-a", negative_prompt="a cat"),
    Request(PROMPT, seed=3, steps=4, preset="released", sampler="dpm++2m", guidance_scale=3),
    Request(PROMPT, seed=4, steps=2, rounds=1, width=72, height=40),
    Request(PROMPT, seed=5, steps=6, rounds=1, guidance={"blur_size": 3, "blur_sigma": 2, "pose_scale": 30}),
    Request(PROMPT, seed=6, steps=4, method="sag"),
    Request(PROMPT, seed=7, steps=3, rounds=1, inversion="direct"),
    Request(PROMPT, seed=8, steps=3, rounds=1, inversion="null-text"),
    Request("a cat", seed=9, steps=2, rounds=1, inversion="null-text", guidance_scale=2),
    Request(PROMPT, seed=10, steps=2, rounds=1, method="resample", resample_steps=3, candidates=3),
]


def assert_alike(results, expected):
    assert [result.seed for result in results] == [result.seed for result in expected]
    for result, alone in zip(results, expected, strict=True):
        for entry, other in zip(result.rounds, alone.rounds, strict=True):
            assert pixel_gap(entry.image, other.image) <= 1


@pytest.fixture(scope="module")
def alone(pipe):
    return [pipe.generate(request) for request in MIXED]


@pytest.mark.parametrize("batch_size", [2, 9])
def test_a_batch_gives_each_request_what_it_would_get_alone(pipe, alone, batch_size):
    reports = []
    assert_alike(pipe.generate_many(MIXED, batch_size=batch_size, progress=reports.append), alone)
    first, last = ([i for i, report in enumerate(reports) if report.image == image] for image in (0, 2))
    assert last[0] < first[-1], "a newcomer should join while others are under way"


def test_threads_share_a_pipeline_even_when_one_gives_up(pipe, alone):
    def give_up(report):
        if report.step == 2:
            raise TimeoutError

    with ThreadPoolExecutor(4) as pool:
        cancelled = pool.submit(pipe.generate, MIXED[0], progress=give_up)
        assert_alike(list(pool.map(pipe.generate, MIXED)), alone)
    assert isinstance(cancelled.exception(), TimeoutError)


def test_a_seed_gives_the_same_bytes_and_no_seed_a_new_one(pipe, tiny_folder):
    first, second = (pipe.generate(PROMPT, steps=2) for _ in range(2))
    assert first.seed != second.seed
    again = load(tiny_folder).generate(PROMPT, steps=2, seed=first.seed)
    assert [entry.image.tobytes() for entry in again.rounds] == [
        entry.image.tobytes() for entry in first.rounds
    ]


def test_the_callers_torch_modes_stay_outside(tiny_folder, alone):
    pipe = load(tiny_folder)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_alike([pipe.generate(MIXED[7])], alone[7:8])
    assert_alike([pipe.generate(MIXED[7])], alone[7:8])


def test_progress_counts_every_step_of_every_pass(pipe):
    reports = []
    pipe.generate(PROMPT, steps=2, rounds=1, progress=reports.append)
    expected = [(0, stage, step, 2) for stage in ("draft", "round 1") for step in (1, 2)]
    assert [(r.image, r.stage, r.step, r.steps) for r in reports] == expected


@pytest.mark.parametrize("size", [(8, 8), (8, 200), (24, 56)], ids=str)
def test_any_multiple_of_eight_runs(pipe, size):
    result = pipe.generate(PROMPT, steps=2, width=size[0], height=size[1], method="blur", rounds=1)
    assert [entry.image.size for entry in result.rounds] == [size] * 2


@pytest.mark.parametrize("prompt", ["", "馬に乗る人 🐎", "a\nb\0c"])
def test_odd_prompts_run_without_complaint(pipe, prompt):
    assert pipe.generate(prompt, steps=1, rounds=0).warnings == ()


def test_what_is_cut_from_a_long_prompt_is_reported(pipe):
    (warning,) = pipe.generate("x " * 225 + "on a horse", steps=1, rounds=0).warnings
    assert warning.endswith("cut: on a horse")


def test_no_rounds_load_no_detector(tiny_folder, tmp_path):
    (junk := tmp_path / "junk.onnx").write_text("no model")
    pipe = load(tiny_folder, detector=junk)
    assert pipe.generate(PROMPT, steps=1, rounds=0).rounds[0].score is None
    with pytest.raises(InputError, match="junk"):
        pipe.generate(PROMPT, steps=1, rounds=1)


@pytest.mark.parametrize(("part", "named"), [("unet", "U-Net"), ("vae", "VAE")])
def test_nan_is_an_error_and_never_an_image(tmp_path, part, named):
    broken = random_pipeline()
    (broken.unet if part == "unet" else broken.vae.decoder).conv_out.bias[0] = torch.nan
    broken.save_pretrained(tmp_path)
    with pytest.raises(HoifastError, match=f"{named} gave NaN"):
        load(tmp_path).generate(PROMPT, steps=1)


def test_images_before_a_failure_still_arrive(pipe):
    requests = [Request(PROMPT, steps=4, rounds=0), Request(PROMPT, steps=1)]
    results = pipe.stream(requests, score=lambda image, scene: float("nan"))
    assert next(results).request.steps == 4
    with pytest.raises(InputError, match="score function returned nan"):
        next(results)


def test_a_flagged_image_is_neither_kept_nor_scored(tmp_path):
    random_pipeline(safety="flags").save_pretrained(tmp_path / "model")
    result = load(tmp_path / "model", detector=lambda images: 1 / 0).generate(PROMPT, steps=1)
    assert (result.flagged, result.image, result.rounds[0].score) == (True, None, None)
    for use in result.explain, lambda: result.save(tmp_path / "image.png"):
        with pytest.raises(HoifastError, match="safety checker"):
            use()
    assert not (tmp_path / "image.png").exists()
    assert not load(tmp_path / "model", safety_checker=False).generate(PROMPT, steps=1).flagged


def test_a_flagged_round_gives_way_to_the_one_before(tmp_path, monkeypatch):
    random_pipeline(safety="passes").save_pretrained(tmp_path)
    verdicts = iter([False, True])
    monkeypatch.setattr("hoifast.loading.safety.SafetyChecker.__call__", lambda *_: [next(verdicts)])
    result = load(tmp_path).generate(PROMPT, steps=1, method="pibg")
    assert ([entry.flagged for entry in result.rounds], result.best_round, result.flagged) == (
        [False, True],
        0,
        False,
    )
    assert "flagged round 1" in result.warnings[-1]


def test_a_lora_reaches_the_image_as_it_does_in_diffusers(tiny_folder, tmp_path, pipe):
    torch.manual_seed(0)
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v"
    factors = {f"{layer}.lora_A.weight": torch.randn(2, 16), f"{layer}.lora_B.weight": torch.randn(32, 2)}
    save_file(factors, lora := tmp_path / "style.safetensors")
    options = {"seed": 0, "steps": 3, "rounds": 0, "sampler": "euler"}
    image = load(tiny_folder, loras=[f"{lora}:0.5"]).generate(PROMPT, **options).image

    stock = load_stock(tiny_folder)
    stock.scheduler = SCHEDULERS["euler"](stock.scheduler.config)
    stock.load_lora_weights(lora)
    generator, scaled = torch.Generator().manual_seed(0), {"scale": 0.5}
    (expected,) = stock(
        PROMPT, num_inference_steps=3, generator=generator, cross_attention_kwargs=scaled
    ).images
    assert pixel_gap(image, expected) <= 1 < 5 < pixel_gap(image, pipe.generate(PROMPT, **options).image)


def test_an_inpainting_checkpoint_does_not_generate(tmp_path):
    random_pipeline(unet={"in_channels": 9}).save_pretrained(tmp_path)
    for attempt in lambda: load(tmp_path, task="generate"), lambda: load(tmp_path).generate(PROMPT):
        with pytest.raises(InputError, match="inpainting checkpoint"):
            attempt()


@pytest.mark.parametrize("option", [{"engine": "fast"}, {"dtype": "int8"}, {"device": "cuda:99"}], ids=str)
def test_unknown_names_are_refused_before_the_model_is_looked_for(option):
    with pytest.raises(InputError, match=next(iter(option.values()))):
        Pipeline.load("./missing", **option)


def test_a_dropped_pipeline_frees_its_weights_without_the_garbage_collector(tiny_folder):
    pipe = load(tiny_folder)
    pipe.generate(PROMPT, steps=1)
    weight = weakref.ref(pipe.models.primary.engine.networks.unet.entry.weight)
    gc.disable()
    try:
        del pipe
        assert weight() is None
    finally:
        gc.enable()


def test_the_library_prints_nothing_and_leaves_torch_as_it_was(tiny_folder, tmp_path):
    script = f"""
import json, sys, hoifast
light = "torch" not in sys.modules
import torch
def state():
    flags = torch.backends.cudnn.benchmark, torch.is_grad_enabled(), torch.get_num_threads()
    return *flags, torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()
before = state()
hoifast.Pipeline.load({str(tiny_folder)!r}, detector=lambda images: [[]]).generate("x " * 99, steps=1)
json.dump([light, state() == before], open({str(tmp_path / "facts")!r}, "w"))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
    assert json.loads((tmp_path / "facts").read_text()) == [True, True]
