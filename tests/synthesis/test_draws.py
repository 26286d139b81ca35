from collections import Counter
from dataclasses import replace
from itertools import cycle, islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from hoifast import InputError
from hoifast.boxes import area, union
from hoifast.data.categories import CATEGORIES, find
from hoifast.data.hico import Labelled, Pair, read_hico
from hoifast.synthesis.draws import DrawOrder
from hoifast.synthesis.labels import Target
from hoifast.synthesis.settings import Settings
from hoifast.synthesis.tally import Tally
from tests.support.checkpoints import SHARED, needs_shared
from tests.synthesis.stand_ins import OBJECT, PERSON

PAIRS = {find("hold", "cup"): 1, find("ride", "horse"): 3, find("kick", "sports ball"): 6}
IMAGES = [
    Labelled(f"{category.id}-{index}", (Pair(PERSON, OBJECT, category),))
    for category, number in (PAIRS | {find("hug", "person"): 1}).items()
    for index in range(number)
]


def first(number, images=IMAGES, **settings):
    return list(islice(DrawOrder(images, Settings(**settings)).draws(), number))


@pytest.mark.parametrize(
    ("sampling", "weights"), [("inverse", [6, 2, 1]), ("balanced", [1, 1, 1]), ("uniform", [1, 3, 6])]
)
def test_categories_are_drawn_by_their_weights(sampling, weights):
    drawn = Counter(draw.category for draw in first(9000, sampling=sampling))
    assert set(drawn) == set(PAIRS)  # and never a pair of two people
    expected = [9000 * weight / sum(weights) for weight in weights]
    assert chisquare([drawn[category] for category in PAIRS], expected).pvalue > 0.001


def test_a_draw_is_independent_of_the_one_before():
    steps = Counter(pairwise(draw.category for draw in first(9000)))
    assert chi2_contingency([[steps[a, b] for b in PAIRS] for a in PAIRS]).pvalue > 0.001


def test_every_source_is_used_before_one_comes_again_and_no_seed_comes_twice():
    draws = first(1000)
    names = [draw.image.name for draw in draws if draw.category.verb == "kick"]
    turns = [names[start : start + 6] for start in range(0, 60, 6)]
    assert all(len(set(turn)) == 6 for turn in turns)
    assert len(set(map(tuple, turns))) > 5
    assert len({draw.seed for draw in draws + first(1000, seed=1)}) == 2000


@given(st.integers(0, 2**63 - 1), st.sampled_from(list(PAIRS)), st.integers(0, 40))
def test_when_a_category_closes_makes_no_difference_to_the_others(seed, closed, moment):
    draws = []
    for draw in DrawOrder(IMAGES, Settings(seed=seed)).draws(
        lambda each: each != closed or len(draws) < moment
    ):
        draws.append(draw)
        if len(draws) == 60:
            break
    assert sum(draw.category == closed for draw in draws[moment:]) <= 1  # it may have been waiting
    others = [draw for draw in draws if draw.category != closed]
    assert others == [draw for draw in first(600, seed=seed) if draw.category != closed][: len(others)]


def test_rare_below_keeps_only_the_rare():
    assert {draw.category.verb for draw in first(100, rare_below=6)} == {"hold", "ride"}
    with pytest.raises(InputError, match="raise `rare_below`"):
        first(1, rare_below=1)


def test_a_box_without_area_is_no_source():
    with pytest.raises(InputError, match="no pair of a person who interacts"):
        first(1, [Labelled("flat", (Pair(PERSON, (5, 5, 5, 9), find("hold", "cup")),))])


@needs_shared
def test_on_hico_det_the_rare_categories_get_most_of_the_draws():
    images = read_hico(SHARED / "hicodet/instances_test2015.json")
    plan = DrawOrder(images, Settings())
    assert len(plan.shares) == 511
    pairs = Counter(pair.category for image in images for pair in image.pairs)
    rare_weight, weight = (sum(1 / pairs[c] for c in plan.shares if pairs[c] < limit) for limit in (10, 1e9))
    rare = sum(pairs[draw.category] < 10 for draw in islice(plan.draws(), 10_000))
    assert rare / 10_000 == pytest.approx(rare_weight / weight, abs=0.015)
    assert rare > 7000


def photo(name, *categories, boxes=(PERSON, OBJECT)):
    return Labelled(name, tuple(Pair(*boxes, find(*each.split())) for each in categories))


RIDING = (10, 2, 20, 20), (4, 12, 28, 30)
HORSES = [photo("feeding", "feed horse", "pet horse"), photo("idle", "no_interaction horse")]
HORSES += [photo(f"riding-{k}", "ride horse", boxes=RIDING) for k in range(30)]


def test_no_interaction_is_drawn_only_when_asked_for():
    def verbs(**settings):
        return {draw.category.verb for draw in first(200, HORSES, sampling="balanced", **settings)}

    assert verbs() == {"feed", "pet", "ride"} == verbs(with_no_interaction=True) - {"no_interaction"}
    assert "no_interaction" in verbs(with_no_interaction=True)
    assert verbs(category=["no_interaction_horse", "Ride:Horse"]) == {"no_interaction", "ride"}


@pytest.mark.parametrize(
    ("name", "words"), [("ride_unicorn", "not in HICO-DET"), ("hold_cup", "no photo can")]
)
def test_a_category_that_cannot_be_drawn_is_named(name, words):
    with pytest.raises(InputError, match=words):
        first(1, HORSES, category=[name])


def test_a_category_with_few_photos_borrows_others_and_keeps_its_own_verbs_and_layout():
    draws = first(30, HORSES, category=["feed_horse"], vary_layout=False)
    photos = Counter(draw.image.name for draw in draws)
    assert (photos.pop("feeding"), set(photos.values())) == (3, {1})
    for draw in draws:
        target = Target.of(draw).laid_out(draw, (48, 32))
        assert (target.verbs, target.kept) == (["feed", "pet"], [])
        assert target.holes[:2] == (draw.pair.person, draw.pair.object)
        assert target.holes[-2][2] <= target.object_box[0]  # beside the horse, and not on it
    assert {draw.image.name for draw in first(9, HORSES, category=["feed_horse"], borrow_below=0)} == {
        "feeding"
    }


def test_a_category_with_no_photo_leaves_the_objects_place_to_attention():
    (draw,) = first(1, HORSES, category=["wash_horse"])
    request = Target.of(draw).laid_out(draw, (48, 32)).request(Settings().resolved(has_adapter=True), 0)
    assert (request.prompt, request.placement) == ("a photo of a person washing a horse", "token")
    assert request.boxes[-1] == union(draw.pair.person, draw.pair.object)


@given(st.integers(0, 2**63 - 1), st.sampled_from([(26, 30), (48, 32), (400, 300)]))
def test_a_photo_that_is_used_again_gets_other_layouts_inside_it(seed, size):
    draws = first(13, [photo("only", "feed horse")], seed=seed)
    original, *again = (Target.of(draw).laid_out(draw, size) for draw in draws)
    assert original.holes == (PERSON, OBJECT)
    assert len({target.layout for target in again}) >= 4
    for person, thing in (target.layout for target in again):
        assert union(person, thing, (0, 0, *size)) == (0, 0, *size)
        assert 0.7 < area(person) / area(PERSON) < 1.6 and 0.7 < area(thing) / area(OBJECT) < 1.6


@needs_shared
def test_at_hico_dets_training_counts_no_photo_makes_over_a_thousandth_of_a_default_set():
    """Its training annotations are not at hand, so each test pair is repeated to its category's count."""
    pairs = {category: [] for category in CATEGORIES}
    for image in read_hico(SHARED / "hicodet/instances_test2015.json"):
        for pair in image.pairs:
            pairs[pair.category].append((image, pair))
    photos = {}
    for category, own in pairs.items():
        for index, (image, pair) in enumerate(islice(cycle(own), category.train_pairs)):
            name = f"{index // len(own)}-{image.name}"
            photos[name] = replace(
                image, name=name, pairs=(*(photos[name].pairs if name in photos else ()), pair)
            )
    tally = Tally.forecast(DrawOrder(list(photos.values()), Settings()), 77_000)
    assert tally.accepted == 77_000 and max(tally.images_of.values()) <= 77
    assert not any(category.verb == "no_interaction" for category in tally.rows)
    assert sum(row.verdicts.total() for c, row in tally.rows.items() if c.train_pairs < 10) > 50_000
