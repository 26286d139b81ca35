"""PIBG and its rounds against the plain implementation."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoifast import Guidance, Pipeline
from hoifast_kernels import operations
from tests.support import plain
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap, relative_error
from tests.support.pipelines import PROMPT, load, load_stock
from tests.support.scenes import FixedDetector, fixed_instances

SIZE, STEPS = (136, 104), 6
OPTIONS = {"seed": 3, "method": "pibg", "steps": STEPS, "width": SIZE[0], "height": SIZE[1]}
PERSON, HORSE = fixed_instances(SIZE[1], SIZE[0])
MAPS = plain.attention_maps(PERSON.joints, HORSE.mask)
SOUND = replace(PERSON, joints=np.maximum(PERSON.joints, [0, 0, 0.8]))


def assert_same_guidance(draft, guided, expected):
    """The guidance is a small part of a latent, so it is the change from the draft that has to agree."""
    assert relative_error(guided - draft, expected - draft) < 2e-3


def finds(*instances):
    return lambda images: [list(instances) for _ in images]


@pytest.mark.parametrize("sampler", plain.SCHEDULERS)
@pytest.mark.parametrize("preset", ["standard", "released"])
def test_a_guided_pass_matches_the_plain_implementation(pipe, stock, decoded, sampler, preset):
    pipe.generate(PROMPT, rounds=1, sampler=sampler, preset=preset, **OPTIONS)
    released = preset == "released"
    maps = plain.attention_maps(PERSON.joints, HORSE.mask, released)
    expected, _ = plain.sample(
        stock, PROMPT, 3, SIZE, STEPS, sampler, maps, (3 if released else 1, 1), released
    )
    assert_same_guidance(*decoded, expected)


@pytest.mark.parametrize("sampler", ["ddim", "dpm++2m"])
def test_v_prediction_is_converted_first(tmp_path, decoded, sampler):
    random_pipeline(scheduler={"prediction_type": "v_prediction"}).save_pretrained(tmp_path)
    stock = load_stock(tmp_path)
    load(tmp_path).generate(PROMPT, rounds=1, sampler=sampler, **OPTIONS)
    assert_same_guidance(*decoded, plain.sample(stock, PROMPT, 3, SIZE, STEPS, sampler, MAPS)[0])


@pytest.mark.parametrize(
    ("method", "maps"),
    [("pose", MAPS[:1]), ("boundary", MAPS[1:]), ("blur", [np.ones_like(MAPS[0])] * 2)],
    ids=["pose", "boundary", "blur"],
)
def test_the_ablations_match_the_plain_implementation(pipe, stock, decoded, method, maps):
    pipe.generate(PROMPT, rounds=1, **OPTIONS | {"method": method})
    assert_same_guidance(*decoded, plain.sample(stock, PROMPT, 3, SIZE, STEPS, maps=maps)[0])


def test_the_approximations_are_the_ones_stated(pipe, stock, decoded):
    shortcuts = {"merge_degraded": True, "guided_share": 0.5, "pose_scale": 2}
    pipe.generate(PROMPT, rounds=1, guidance=shortcuts, **OPTIONS)
    merged = np.stack([MAPS[0], MAPS[0], MAPS[1]])
    expected, _ = plain.sample(
        stock, PROMPT, 3, SIZE, STEPS, maps=[merged], scales=[3], weights=[1, 1, 1, 0, 0, 0]
    )
    assert_same_guidance(*decoded, expected)


def count_evaluations(pipe):
    rows, unet = [], pipe.models.primary.engine.networks.unet
    unet.register_forward_hook(lambda _, inputs, outputs: rows.append(outputs[0].shape[:2].numel()))
    return rows


@pytest.mark.parametrize("sampler", ["ddim", "euler-a", "dpm++2m-karras", "pipeline"])
def test_cheap_rounds_equal_whole_passes_with_their_weights(tiny_folder, stock, decoded, sampler):
    """The first steps are the last pass's, with its multistep history and its place in the noise."""
    if sampler == "pipeline":
        scheduler = plain.SCHEDULERS["euler-a"](stock.scheduler.config)
        own = type(stock)(**stock.components | {"scheduler": scheduler}, requires_safety_checker=False)
        pipe = Pipeline.from_pipe(own, detector=FixedDetector())
    else:
        pipe = load(tiny_folder)
    schedule, rows = (
        {"merge_degraded": True, "skipped_share": 0.2, "guided_steps": 2},
        count_evaluations(pipe),
    )
    pipe.generate(PROMPT, rounds=2, min_gain=-1, sampler=sampler, guidance=schedule, **OPTIONS)
    assert sum(rows) == 2 * STEPS + 2 * (2 * 4 + 2)
    kept, sampler = None, sampler.replace("pipeline", "euler-a")
    for before, after in pairwise(decoded):
        expected, kept = plain.sample(
            stock,
            PROMPT,
            3,
            SIZE,
            STEPS,
            sampler,
            [np.stack(MAPS)],
            [2],
            kept=kept,
            weights=[0, 0, 3, 0, 2, 0],
        )
        assert_same_guidance(before, after, expected)


def test_the_default_round_makes_an_image_of_203_evaluations(tiny_folder):
    rows = count_evaluations(pipe := load(tiny_folder))
    pipe.generate(PROMPT, seed=0, rounds=1)
    assert sum(rows) == 203


@given(st.integers(1, 200), st.floats(0, 0.99), st.floats(0.01, 1), st.integers(1, 200))
def test_guided_steps_stand_for_every_step_between_the_start_and_the_end(steps, start, end, most):
    weights = Guidance(skipped_share=start, guided_share=end, guided_steps=most).step_weights(steps)
    window = range(math.ceil(end * steps))
    window = window[min(int(start * steps), len(window) - 1) :]
    guided = np.flatnonzero(weights)
    assert len(weights) == steps and sum(weights) == len(window) and len(guided) == min(most, len(window))
    assert set(guided) <= set(window) and np.ptp(np.array(weights)[guided]) <= 1


@pytest.mark.parametrize("preset", ["standard", "released"])
def test_an_empty_mask_costs_no_evaluation(tiny_folder, stock, decoded, preset):
    pipe, released = load(tiny_folder, detector=finds(SOUND, HORSE)), preset == "released"
    rows = count_evaluations(pipe)
    result = pipe.generate(PROMPT, rounds=1, preset=preset, **OPTIONS)
    assert sum(rows) == (2 + 3) * STEPS
    assert any("pose guidance is skipped" in note for note in result.warnings)
    maps = plain.attention_maps(SOUND.joints, HORSE.mask, released)
    expected, _ = plain.sample(
        stock, PROMPT, 3, SIZE, STEPS, "ddim", maps, (3 if released else 1, 1), released
    )
    assert_same_guidance(*decoded, expected)


@pytest.mark.parametrize(
    ("found", "why"), [((), "No person"), ((HORSE,), "No person"), ((SOUND,), "No object")]
)
def test_with_nothing_to_guide_the_draft_is_the_result(tiny_folder, pipe, found, why):
    result = load(tiny_folder, detector=finds(*found)).generate(PROMPT, **OPTIONS)
    assert len(result.rounds) == 1
    assert any(why in note for note in result.warnings)
    assert pixel_gap(result.image, pipe.generate(PROMPT, rounds=0, **OPTIONS).image) == 0


@pytest.mark.parametrize("sampler", ["ddim", "euler-a", "dpm++2m"])
def test_each_round_replays_the_guidance_before_it(pipe, stock, decoded, sampler):
    pipe.generate(PROMPT, rounds=3, min_gain=-1, sampler=sampler, **OPTIONS)
    assert len(decoded) == 4
    kept = None
    for before, after in pairwise(decoded):
        expected, kept = plain.sample(stock, PROMPT, 3, SIZE, STEPS, sampler, MAPS, kept=kept)
        assert_same_guidance(before, after, expected)


@pytest.mark.parametrize("sampler", plain.SCHEDULERS)
def test_with_no_guidance_a_replay_is_exact(pipe, decoded, sampler):
    off = {"pose_scale": 0, "interaction_scale": 0}
    pipe.generate(PROMPT, rounds=2, min_gain=0, sampler=sampler, guidance=off, **OPTIONS)
    assert len(decoded) == 3
    assert all(torch.equal(latent, decoded[0]) for latent in decoded)


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ([0.1, 0.2, 0.3, 0.4], 3),
        ([0.1, 0.2, 0.205], 2),
        ([0.1, 0.3, 0.2], 1),
        ([0.5, 0.4], 0),
        ([0.5, 0.5], 0),
    ],
)
def test_rounds_stop_when_the_gain_is_small_and_the_best_is_returned(pipe, scores, best):
    remaining = iter(scores)
    result = pipe.generate(PROMPT, method="pibg", seed=0, steps=2, score=lambda image, scene: next(remaining))
    assert [entry.score for entry in result.rounds] == scores
    assert result.best_round == best
    assert result.image is result.rounds[best].image


def test_the_loop_gives_the_same_on_the_fused_guidance_kernels(tiny_folder, decoded):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("on a GPU the triton engine's own tests cover this")
    pipe = load(tiny_folder)
    for ops in operations.REFERENCE, operations.fused(pipe.device):
        pipe.models.primary.engine.ops = ops
        pipe.generate(PROMPT, method="pibg", seed=0, steps=3, rounds=2, min_gain=-1, sampler="dpm++2m")
    assert_same_guidance(decoded[0], decoded[5], decoded[2])
