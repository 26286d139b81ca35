import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hoifast import Guidance, InpaintRequest, InputError, Request
from hoifast.presets import EXACT


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"width": 2056}, "width` .* 2048, not 2056"),
        ({"height": 500}, "height` .* multiple of 8, not 500"),
        ({"width": 0}, "width` .* 8, not 0"),
        ({"steps": 201}, "steps` .* 200, not 201"),
        ({"prompt": "x" * 10_001}, "prompt` has 10,001 characters, and the limit is 10,000"),
        ({"prompt": None}, "prompt` is needed"),
        ({"prompt": "\udce9"}, "prompt` should be a valid string"),
        ({"seed": -1}, "seed"),
        ({"guidance_scale": float("nan")}, "guidance_scale` .* finite"),
        ({"sampler": "plms"}, "sampler` should be 'ddim', .* not 'plms'"),
        ({"preset": "best"}, "preset` should be"),
        ({"preset": ["standard"]}, "preset` should be"),
        ({"stepz": 3}, "no option 'stepz'"),
        ({"guidance": 7.5}, "guidance` should be"),
        ({"guidance": {"blur_size": 4}}, "guidance.blur_size` should be odd"),
        ({"guidance": {"parts": ["feet"]}}, "'hands' or 'animal', not 'feet'"),
        ({"guidance": {"confidence_band": (0.7, 0.4)}}, "low <= high"),
        ({"preset": "released", "method": "pibg", "rounds": 2}, "runs one round"),
        ({"method": "sag", "rounds": 1}, "no rounds"),
        ({"inversion": "direct", "sampler": "euler"}, "needs the ddim sampler"),
    ],
)
def test_a_bad_value_is_refused_in_one_line(options, says):
    with pytest.raises(InputError, match=says) as refusal:
        Request(**{"prompt": "a person"} | options)
    assert "\n" not in str(refusal.value)


def test_the_default_number_of_rounds_follows_the_preset_and_the_method():
    changes = {}, {"preset": "released"}, {"method": "sag"}
    assert [Request("").replace(**each).resolved().rounds for each in changes] == [3, 1, 0]


@pytest.mark.parametrize("constants", [{"blur_sigma": 2}, Guidance(blur_sigma=2)], ids=["dict", "Guidance"])
def test_given_constants_replace_only_themselves(constants):
    guidance = Request("", preset="released", guidance=constants).guidance
    assert (guidance.blur_sigma, guidance.pose_scale, guidance.contact_pairs) == (2, 3, 3)


def test_a_change_of_preset_brings_its_constants():
    changed = Request("", rounds=1, guidance={"blur_sigma": 2}).replace(preset="released")
    assert (changed.guidance.blur_sigma, changed.guidance.pose_scale) == (2, 3)


@pytest.mark.parametrize("kind", [Request, InpaintRequest])
def test_fast_changes_defaults_and_leaves_choices(kind):
    exact, fast = kind("", seed=0).resolved(), kind("", seed=0, fast=True).resolved()
    assert fast.steps < exact.steps and fast.sampler != exact.sampler
    for changed, wanted in (exact.replace(fast=True), fast), (fast.replace(fast=False), exact):
        assert (changed.resolved().steps, changed.resolved().sampler) == (wanted.steps, wanted.sampler)
    assert kind("", seed=0, fast="no").resolved() == exact
    assert kind("", steps=30, fast=True).resolved().steps == kind("", steps=30).replace(fast=True).steps == 30


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "fast": st.booleans(),
            "steps": st.sampled_from([12, 50]),
            "guidance_scale": st.just(7.5),
            "method": st.sampled_from(["pibg", "resample", "pibg+resample"]),
            "preset": st.sampled_from(["standard", "released"]),
            "inversion": st.sampled_from(["replay", "direct"]),
            "guidance": st.sampled_from([{"pose_scale": 1}, {"parts": ["hands"]}, {"merge_degraded": False}]),
        },
    )
)
def test_a_request_means_what_it_holds(options):
    request = Request("x", seed=1, **options)
    for twin in (
        Request(**request.model_dump()),
        Request(**json.loads(request.model_dump_json())),
        request.replace(seed=1),
    ):
        assert twin == request and twin.resolved() == request.resolved()
        assert twin.for_refining().resolved() == request.for_refining().resolved()
    resolved = request.resolved()
    assert Request(**resolved.model_dump()).resolved() == resolved
    assert None not in [getattr(resolved, name) for name in Request.DEFAULTS]


def test_requests_that_refine_differently_are_not_equal():
    plain, asking = Request("x", seed=1), Request("x", seed=1, preset="standard")
    assert plain != asking and (plain.for_refining().method, asking.for_refining().method) == (
        "resample",
        "pibg",
    )


def test_fast_keeps_to_ddim_where_there_is_an_inversion():
    for request in (
        Request("", fast=True, method="pibg").for_refining(),
        Request("", fast=True, inversion="direct"),
    ):
        assert (request.sampler, request.resolved().guidance.merge_degraded) == ("ddim", True)


def test_only_the_default_method_and_fast_guide_cheaply():
    def schedule(request):
        return request.resolved().guidance.model_dump(include=set(EXACT))

    cheap = schedule(Request(""))
    assert cheap == schedule(Request("", method="pibg", fast=True)) != EXACT
    assert schedule(Request("", method="pibg")) == schedule(Request("", guidance=EXACT)) == EXACT
    assert schedule(Request("").resolved().replace(method="pibg")) == EXACT
    assert schedule(Request("", method="pibg").resolved().replace(fast=True)) == cheap
    assert (
        schedule(Request("", guidance={"guided_steps": 9}).resolved().replace(sampler="ddpm"))["guided_steps"]
        == 9
    )
    assert Request("", sampler="pipeline").resolved().guidance.step_weights(50) == [0] * 5 + [1] * 45
    for more in {"sampler": "euler-a"}, {"preset": "released"}, {"guidance": {"pose_scale": 3}}:
        assert schedule(Request("", **more))["guided_steps"] > cheap["guided_steps"]


def test_image_k_of_a_batch_uses_seed_plus_k():
    assert [(r.prompt, r.seed) for r in Request.batch(["a", "b"], 2, seed=5)] == [
        ("a", 5),
        ("a", 6),
        ("b", 7),
        ("b", 8),
    ]
    first, second = Request.batch(["a"], 2)
    assert second.seed == first.seed + 1
