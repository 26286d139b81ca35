from collections import Counter
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from hoifast import InputError
from hoifast.data.categories import find
from hoifast.data.hico import Labelled, Pair, read_hico
from hoifast.synthesis.plan import Plan
from hoifast.synthesis.settings import Settings
from tests.support.checkpoints import SHARED, needs_shared
from tests.synthesis.stand_ins import OBJECT, PERSON

PAIRS = {find("hold", "cup"): 1, find("ride", "horse"): 3, find("kick", "sports ball"): 6}
IMAGES = [
    Labelled(f"{category.id}-{index}", (Pair(PERSON, OBJECT, category),))
    for category, number in (PAIRS | {find("hug", "person"): 1}).items()
    for index in range(number)
]


def first(number, images=IMAGES, **settings):
    return list(islice(Plan(images, Settings(**settings)).draws(), number))


@pytest.mark.parametrize(
    ("sampling", "weights"), [("inverse", [6, 2, 1]), ("balanced", [1, 1, 1]), ("uniform", [1, 3, 6])]
)
def test_categories_are_drawn_by_their_weights(sampling, weights):
    drawn = Counter(draw.pair.category for draw in first(9000, sampling=sampling))
    assert set(drawn) == set(PAIRS)  # and never a pair of two people
    expected = [9000 * weight / sum(weights) for weight in weights]
    assert chisquare([drawn[category] for category in PAIRS], expected).pvalue > 0.001


def test_a_draw_is_independent_of_the_one_before():
    steps = Counter(pairwise(draw.pair.category for draw in first(9000)))
    assert chi2_contingency([[steps[a, b] for b in PAIRS] for a in PAIRS]).pvalue > 0.001


def test_every_source_is_used_before_one_comes_again_and_no_seed_comes_twice():
    draws = first(1000)
    names = [draw.image.name for draw in draws if draw.pair.category.verb == "kick"]
    turns = [names[start : start + 6] for start in range(0, 60, 6)]
    assert all(len(set(turn)) == 6 for turn in turns)
    assert len(set(map(tuple, turns))) > 5
    assert len({draw.seed for draw in draws + first(1000, seed=1)}) == 2000


@given(st.integers(0, 2**63 - 1), st.sampled_from(list(PAIRS)), st.integers(0, 40))
def test_when_a_category_closes_makes_no_difference_to_the_others(seed, closed, moment):
    draws = []
    for draw in Plan(IMAGES, Settings(seed=seed)).draws(lambda each: each != closed or len(draws) < moment):
        draws.append(draw)
        if len(draws) == 60:
            break
    assert sum(draw.pair.category == closed for draw in draws[moment:]) <= 1  # it may have been waiting
    others = [draw for draw in draws if draw.pair.category != closed]
    assert others == [draw for draw in first(600, seed=seed) if draw.pair.category != closed][: len(others)]


def test_rare_below_keeps_only_the_rare():
    assert {draw.pair.category.verb for draw in first(100, rare_below=6)} == {"hold", "ride"}
    with pytest.raises(InputError, match="raise --rare-below"):
        first(1, rare_below=1)


def test_a_box_without_area_is_no_source():
    with pytest.raises(InputError, match="no pair of a person and an object"):
        first(1, [Labelled("flat", (Pair(PERSON, (5, 5, 5, 9), find("hold", "cup")),))])


@needs_shared
def test_on_hico_det_the_rare_categories_get_most_of_the_draws():
    images = read_hico(SHARED / "hicodet/instances_test2015.json")
    plan = Plan(images, Settings())
    assert len(plan.shares) == 590
    pairs = Counter(pair.category for image in images for pair in image.pairs)
    rare_weight, weight = (sum(1 / pairs[c] for c in plan.shares if pairs[c] < limit) for limit in (10, 1e9))
    rare = sum(pairs[draw.pair.category] < 10 for draw in islice(plan.draws(), 10_000))
    assert rare / 10_000 == pytest.approx(rare_weight / weight, abs=0.015)
    assert rare > 7000
