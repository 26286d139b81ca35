"""What a request may cost. The oracle is a count of what the networks really evaluate."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from hoifast import Region, Request, Verdict
from hoifast.server.limits import DECODING, most_work
from hoifast_engines.networks.unet import UNet
from hoifast_engines.networks.vae import Decoder
from tests.server.support import EDITS, REFINEMENTS, as_file
from tests.support.pipelines import PROMPT, load


class NeverSatisfied:
    """It finds more regions than a round may try, and each candidate is a near miss."""

    def regions(self, picture):
        return [Region(f"spot {k}", (4 * k, 8, 4 * k + 16, 40)) for k in range(12)]

    def judge(self, region, before, candidates):
        return [Verdict(1.0, "not quite")] * len(candidates)


def work_done(call):
    work = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for network, cost in (
            (UNet, lambda x, _, contexts, *__: contexts.shape[:2].numel() / 2),
            (Decoder, lambda x: DECODING * len(x)),
        ):

            def counted(self, *inputs, forward=network.forward, cost=cost):
                work["steps"] += cost(*inputs)
                return forward(self, *inputs)

            patch.setattr(network, "forward", counted)
        call()
    return work["steps"]


def bound(pipe, request):
    model = pipe.models.primary.model
    return most_work(model.completed(request), model, is_marked=False)


def test_the_bound_is_reached_by_a_repair_that_tries_all_it_may(tiny_folder):
    pipe = load(tiny_folder, safety_checker=False)
    request = Request(PROMPT, seed=0, rounds=2, candidates=2, resample_steps=1).for_refining()
    photo = Image.radial_gradient("L").resize((64, 64))
    assert work_done(lambda: pipe.refine(photo, request, critic=NeverSatisfied())) == bound(pipe, request)


@settings(max_examples=8)
@given(
    st.sampled_from(["pibg+resample", "pibg", "blur", "sag"]),
    st.sampled_from(["replay", "direct", "null-text"]),
    st.integers(1, 2),
)
def test_no_method_does_more_than_its_bound(pipe, method, inversion, rounds):
    options = (
        {"method": method}
        if method == "sag"
        else {"method": method, "inversion": inversion, "rounds": rounds}
    )
    request = Request(
        PROMPT, seed=0, steps=2, width=64, height=64, min_gain=-1, candidates=1, resample_steps=1, **options
    )
    assert 2 < work_done(lambda: pipe.generate(request)) <= bound(pipe, request)


@pytest.mark.parametrize("path", [EDITS, REFINEMENTS])
def test_a_compressed_recipe_comes_back_no_larger(api, photo, path):
    recipe = PngInfo()
    for name in "workflow", "prompt", "parameters":
        recipe.add_text(name, "x" * 900_000, zip=True)
    _, upload = as_file(photo, pnginfo=recipe)
    response = api.upload(path, image=upload, boxes="0,0,50,50")
    assert response.is_success and len(response.content) < 100_000
