"""Named LoRA sets. The oracle is a pipeline that was loaded with those LoRAs, which test_lora.py checks."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from hoifast import InputError, Lora, Request
from hoifast.errors import NotFinite, OutOfMemory
from hoifast.imaging import png
from hoifast.runtime import executor, scheduler
from tests.support.checkpoints import TINY, clip, random_pipeline, random_xl_pipeline
from tests.support.compare import pixel_gap
from tests.support.loras import random_lora
from tests.support.pipelines import PROMPT, gated, load
from tests.support.recipes import as_png

QUICK = Request(f"{PROMPT}, zwx", seed=0, steps=2, rounds=0)
PHOTO, BOX = Image.radial_gradient("L").resize((64, 64)).convert("RGB"), (8, 8, 48, 48)


@pytest.fixture(scope="module")
def sets(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")

    def lora(name, *arguments, **options):
        return random_lora(folder / f"{name}.safetensors", stock, sum(name.encode()), *arguments, **options)

    ramp = torch.linspace(-0.3, 0.3, 16)
    rare = {
        "lora_unet_mid_block_attentions_0_transformer_blocks_0_norm1.w_norm": ramp.repeat(2),
        "lora_unet_conv_in.diff_b": ramp,
        "text_encoders.clip_l.transformer.text_model.embeddings.token_embedding.diff": 0.1
        * ramp.expand_as(stock.text_encoder.get_input_embeddings().weight),
    }
    return {
        "ink": [lora("ink")],
        "dora": [lora("locon", "."), Lora(lora("dora", ".", kind="dora"), 0.6)],
        "lycoris": [f"{lora('loha', 'conv|attn', kind='loha')}:-0.7", lora("lokr", kind="lokr", extra=rare)],
        "words": [lora("words", "encoder", extra={"bundle_emb.zwx.emb_params": ramp[None]})],
    }


@pytest.fixture(scope="module")
def alone(tiny_folder, sets):
    """A pipeline for each set."""
    pipelines = {name: load(tiny_folder, loras=each, safety_checker=False) for name, each in sets.items()}
    return pipelines | {None: load(tiny_folder, safety_checker=False)}


@pytest.fixture(scope="module")
def expected(alone):
    images = {name: pipeline.generate(QUICK).image for name, pipeline in alone.items()}
    assert all(pixel_gap(images[a], images[b]) > 5 for a in images for b in images if a != b)
    return images


@pytest.fixture(scope="module")
def shared(tiny_folder, sets):
    with load(tiny_folder, lora_sets=sets, safety_checker=False) as pipeline:
        yield pipeline


@pytest.fixture
def steps(shared, monkeypatch):
    """The set and the number of images of each step."""
    names = {shared.models.for_task("generate", name).engine: name for name in ("ink", "dora", None)}
    seen, advance = [], executor.advance
    monkeypatch.setattr(
        executor,
        "advance",
        lambda engine, states: seen.append((names[engine], len(states))) or advance(engine, states),
    )
    return seen


def test_each_set_gives_its_own_pipelines_picture_in_any_order_and_from_threads(shared, expected):
    names = random.Random(0).sample([*expected] * 3, 15)
    requests = [QUICK.replace(lora_set=name) for name in names]
    with ThreadPoolExecutor(8) as threads:
        results = [*threads.map(shared.generate, requests[:10]), *shared.generate_many(requests[10:])]
    for name, result in zip(names, results, strict=True):
        assert result.request.lora_set == name and pixel_gap(result.image, expected[name]) <= 1


def test_guidance_repairs_and_edits_use_the_set(shared, alone):
    for call in (
        lambda pipe, **more: pipe.generate(QUICK, rounds=1, method="pibg", **more),
        lambda pipe, **more: pipe.refine(
            PHOTO, PROMPT, box=BOX, seed=0, steps=2, candidates=1, rounds=1, **more
        ),
        lambda pipe, **more: pipe.inpaint(PHOTO, PROMPT, box=BOX, seed=0, steps=2, **more),
    ):
        result, own = call(shared, lora_set="dora"), call(alone["dora"])
        assert pixel_gap(result.rounds[-1].image, own.rounds[-1].image) <= 1
        assert result.origin == own.origin


@pytest.mark.parametrize("family", ["SD 2", "SDXL"])
def test_other_families_and_a_lora_that_every_set_has(tmp_path, family):
    sd2 = {"unet": {"use_linear_projection": True}, "scheduler": {"prediction_type": "v_prediction"}}
    stock = (
        random_xl_pipeline() if family == "SDXL" else random_pipeline(TINY | {"text": clip(16, 2, 2)}, **sd2)
    )
    stock.save_pretrained(tmp_path)
    base, own = (random_lora(tmp_path / f"{seed}.safetensors", stock, seed, ".") for seed in (0, 1))
    pipeline = load(tmp_path, loras=[base], lora_sets={"own": own})
    plain, image = (pipeline.generate(QUICK, lora_set=name).image for name in (None, "own"))
    assert pixel_gap(image, load(tmp_path, loras=[base, own]).generate(QUICK).image) <= 1
    assert pixel_gap(image, plain) > 5


def test_a_set_goes_with_a_clip_skip_and_embeddings(tmp_path):
    (stock := random_pipeline(TINY | {"text": clip(16, 2, 2)})).save_pretrained(tmp_path)
    vectors = torch.randn(3, 2, 16, generator=torch.Generator().manual_seed(0))
    words = [tmp_path / f"{word}.safetensors" for word in ("zwx", "horse")]
    for path, each in zip(words, vectors, strict=False):
        save_file({"emb_params": each}, path)
    bundled = {f"bundle_emb.{word}.emb_params": vectors[2] for word in ("zwx", "person")}
    lora = random_lora(tmp_path / "ink.safetensors", stock, 0, extra=bundled)
    loaded = partial(load, tmp_path, embeddings=words, safety_checker=False)
    own, shared = loaded(loras=[lora], clip_skip=2), loaded(lora_sets={"ink": lora}, clip_skip=2)
    assert pixel_gap(shared.generate(QUICK, lora_set="ink").image, own.generate(QUICK).image) <= 1
    assert pixel_gap(shared.generate(QUICK).image, loaded(clip_skip=2).generate(QUICK).image) <= 1

    source = as_png(PHOTO, parameters=f"{QUICK.prompt}\nSteps: 2, Clip skip: 2")
    few = {"box": BOX, "seed": 0, "steps": 2, "candidates": 1, "rounds": 1}
    result = loaded(lora_sets={"ink": lora}).refine(source, lora_set="ink", **few)
    assert result.origin == (alone := own.refine(source, **few)).origin
    assert pixel_gap(result.choose(0, 0).image, alone.choose(0, 0).image) <= 1


@pytest.mark.parametrize("placement", ["token", "prompt"])
def test_an_inpainting_checkpoint_with_an_adapter_takes_sets(tiny_inpainting, tmp_path, placement):
    model, adapter, stock = tiny_inpainting
    lora = random_lora(tmp_path / "ink.safetensors", stock, 0, ".")
    shared, own = (
        load(model, adapter=adapter, safety_checker=False, **options)
        for options in ({"lora_sets": {"ink": lora}}, {"loras": [lora]})
    )
    options = {"box": BOX, "seed": 0, "steps": 2, "object": "horse", "placement": placement}
    plain, image = (shared.inpaint(PHOTO, PROMPT, lora_set=name, **options).image for name in (None, "ink"))
    assert pixel_gap(image, own.inpaint(PHOTO, PROMPT, **options).image) <= 1 < pixel_gap(image, plain)


def test_a_served_pictures_distilled_sampler_is_taken_only_with_its_set(shared):
    made = shared.generate(QUICK, sampler="lcm", lora_set="ink")
    origin = made.origin.model_copy(update={"loras": (), "lora_hashes": ()})
    served = png.encode(made.image, png.Settings(request=made.request, origin=origin, round=0))
    same, plain = (shared.refine(served, rounds=0, lora_set=name) for name in ("ink", None))
    assert (same.request.sampler, same.request.guidance_scale, same.warnings) == ("lcm", 0, ())
    assert (plain.request.sampler, plain.request.guidance_scale) == ("ddim", 7.5)
    assert "LoRA set ink" in plain.warnings[0]


def test_a_thousand_switches_leave_the_plain_models_bytes_and_no_tensor(tmp_path):
    small = {"block_out_channels": [16], "down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    (stock := random_pipeline(unet=small)).save_pretrained(tmp_path)
    sets = {name: random_lora(tmp_path / f"{name}.safetensors", stock, 0, name) for name in ("to_q", "conv1")}
    pipeline = load(tmp_path, lora_sets=sets, dtype="bf16")
    engines = [pipeline.models.for_task("generate", name).engine for name in (*sets, None)]
    buffers = list(engines[0].networks.unet.buffers())

    def plain():
        return pipeline.generate(QUICK).image.tobytes(), [each.float().numpy().tobytes() for each in buffers]

    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    first = plain()
    assert pipeline.generate(QUICK, lora_set="conv1").image.tobytes() != first[0]
    held = tensors()
    for index in range(1000):
        engines[index % 3].activate()
    assert tensors() <= held and plain() == first


def test_requests_of_a_set_share_batches_and_sets_take_turns(shared, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_STEPS", 3)
    with gated(shared):
        futures = [shared.submit(QUICK, steps=7, lora_set="ink")]
        futures += [shared.submit(QUICK, lora_set=name) for name in ("dora", None, "ink", "dora")]
    for future in futures:
        future.result(60)
    turns = [(name, [images for _, images in turn]) for name, turn in groupby(steps, lambda step: step[0])]
    assert sorted(turns[:3], key=str) == [("dora", [2, 2]), ("ink", [2, 2, 1]), (None, [1, 1])]
    assert turns[3:] == [("ink", [1] * 4)]


def test_an_endless_stream_of_one_set_keeps_another_waiting_for_one_batch(shared, steps):
    with gated(shared):
        flood = shared.submit_many([QUICK] * 64, lora_set="ink")
        late = shared.submit(QUICK, lora_set="dora")
        late.add_done_callback(lambda _: [future.cancel() for future in flood])
    late.result(60)
    assert [name for name, _ in steps] == ["ink"] * 2 + ["dora"] * 2


def test_bad_sets_harm_no_other(tiny_folder, stock, sets, expected, tmp_path, caplog):
    other_family = {f"lora_unet_conv_in.lora_{role}.weight": torch.ones(2, 2) for role in ("down", "up")}
    save_file(other_family, misfit := tmp_path / "misfit.safetensors")
    (cut := tmp_path / "cut.safetensors").write_bytes(sets["ink"][0].read_bytes()[:-9])
    save_file(
        load_file(sets["ink"][0]),
        odd := tmp_path / "odd.safetensors",
        {"lora_adapter_metadata": '{"lora_alpha": "x"}'},
    )
    causes = {"odd": "TypeError", "missing": "No such file", "cut": "cut off", "misfit": "another shape"}
    bad = {"odd": odd, "missing": tmp_path / "none.safetensors", "cut": cut, "misfit": [*sets["ink"], misfit]}
    wild = Lora(random_lora(tmp_path / "wild.safetensors", stock, 0, "."), 1e38)
    pipeline = load(tiny_folder, lora_sets=bad | {"nan": [wild], "ink": sets["ink"]})
    assert pipeline.lora_sets == ("nan", "ink")
    for name, cause in causes.items():
        assert f"The LoRA set {name} is left out" in caplog.text
        with pytest.raises(InputError, match=cause):
            pipeline.generate(QUICK, lora_set=name)
    with pytest.raises(InputError, match="no LoRA set 'oil': use one of nan, ink"):
        pipeline.generate(QUICK, lora_set="oil")
    with gated(pipeline):
        futures = {name: pipeline.submit(QUICK, lora_set=name) for name in ("nan", "ink", None)}
    assert isinstance(futures.pop("nan").exception(60), NotFinite)
    assert all(pixel_gap(each.result(60).image, expected[name]) <= 1 for name, each in futures.items())


def test_a_switch_that_runs_out_of_memory_halfway_is_made_good(shared, monkeypatch):
    before = shared.generate(QUICK).image
    with monkeypatch.context() as patch:
        patch.setattr("hoifast_engines.networks.unet.Head", Mock(side_effect=torch.OutOfMemoryError))
        assert isinstance(shared.submit(QUICK, lora_set="dora").exception(60), OutOfMemory)
    assert pixel_gap(shared.generate(QUICK).image, before) == 0


def test_no_step_runs_until_the_back_end_has_followed_a_switch(shared, monkeypatch):
    shared.generate(QUICK)
    follow = Mock(side_effect=[MemoryError, None])
    monkeypatch.setattr(shared.models.primary.engine.backend, "weights_changed", follow)
    assert "MemoryError" in str(shared.submit(QUICK, lora_set="dora").exception(60))
    shared.generate(QUICK, lora_set="dora")
    assert follow.call_count == 2


def test_a_failure_of_the_machine_is_not_blamed_on_a_sets_file(shared, monkeypatch):
    """A server passes an `InputError` on to its client, and that one would name the file."""
    monkeypatch.setattr("hoifast.loading.lora.changed_weight", Mock(side_effect=RuntimeError("no memory")))
    error = shared.submit("a new prompt", lora_set="words").exception(60)
    assert (type(error), str(error)) == (RuntimeError, "no memory")


def test_a_file_that_is_replaced_later_changes_nothing(tiny_folder, stock, expected, tmp_path):
    path = random_lora(tmp_path / "ink.safetensors", stock, sum(b"ink"))
    with torch.inference_mode():  # a caller's mode must not reach the buffers
        pipeline = load(tiny_folder, lora_sets={"ink": path})
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert pixel_gap(pipeline.generate(QUICK, lora_set="ink").image, expected["ink"]) <= 1


def test_what_cannot_have_a_set_is_refused(shared, pipe, tiny_folder, sets):
    with pytest.raises(InputError, match="none was loaded"):
        pipe.generate(QUICK, lora_set="ink")
    with pytest.raises(InputError, match="the same in variants"):
        shared.submit_variants([QUICK, QUICK.replace(lora_set="ink")])
    with pytest.raises(InputError, match="name should be"):
        load(tiny_folder, lora_sets={"a b": sets["ink"]})
    with pytest.raises(InputError, match="another checkpoint"):
        load(tiny_folder, lora_sets={"ink": sets["ink"]}, inpaint_model="mini").inpaint(
            PHOTO, PROMPT, box=BOX, lora_set="ink"
        )
