from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hoifast.data.categories import find
from hoifast.data.hico import Pair
from hoifast.synthesis.labels import Detection
from tests.synthesis.stand_ins import target_of

RIDE, SIT, IDLE = (find(verb, "bicycle") for verb in ("ride", "sit_on", "no_interaction"))
CUP = find("hold", "cup")
RIDER = Pair((100, 0, 200, 100), (100, 60, 300, 200), RIDE)  # the mask's box is (100, 0, 300, 200)
BICYCLE = (120, 80, 280, 190)


def judge(people, things=(BICYCLE,), others=()):
    found = ([Detection(0.9 - k / 100, box) for k, box in enumerate(boxes)] for boxes in (people, things))
    return target_of(RIDER, [RIDER, *others]).judge(*found)


def test_the_labels_are_the_detections_under_every_verb_of_the_group():
    again = Pair((104, 0, 200, 96), (110, 60, 300, 190), SIT)
    assert target_of(RIDER, [RIDER, again]).prompt == "a photo of a person riding and sitting on a bicycle"
    person = (110, 5, 190, 120)
    assert judge([person], others=[again]) == ("accepted", [Pair(person, BICYCLE, c) for c in (RIDE, SIT)])


def test_no_interaction_is_never_labelled_beside_a_verb():
    idle = Pair(RIDER.person, RIDER.object, IDLE)
    riding, standing = (target_of(pair, [RIDER, idle]) for pair in (RIDER, idle))
    assert (riding.categories, standing.categories) == ((RIDE,), (IDLE,))
    assert riding.kept == standing.kept == []


@pytest.mark.parametrize(
    ("people", "things", "verdict"),
    [
        ([], [BICYCLE], "no person"),
        ([(75, 0, 175, 100)], [BICYCLE], "person outside the mask"),  # 75% inside is not enough
        ([(76, 0, 176, 100)], [BICYCLE], "accepted"),
        ([(200, 0, 300, 100)], [BICYCLE], "person outside the mask"),  # in its box's corner, 40% repainted
        ([(200, 100, 300, 171)], [BICYCLE], "only a bystander"),
        ([(200, 100, 300, 170)], [BICYCLE], "accepted"),  # an IoU of 0.7
        ([RIDER.person], [], "no object"),
        ([RIDER.person], [(0, 0, 90, 90), (250, 100, 350, 200), (210, 0, 290, 55)], "no object"),
    ],
)
def test_the_filter_accepts_only_within_its_limits(people, things, verdict):
    given, pairs = judge(people, things, [Pair((200, 100, 300, 200), (400, 0, 410, 10), CUP)])
    assert (given, bool(pairs)) == (verdict, verdict == "accepted")


def test_the_subject_is_no_bystander_but_a_person_whom_they_hug_is():
    hug = Pair((102, 2, 200, 100), (200, 100, 300, 200), find("hug", "person"))
    assert judge([RIDER.person], others=[hug])[0] == "accepted"
    assert judge([hug.object], others=[hug])[0] == "only a bystander"


def test_each_detection_is_paired_with_its_nearest_and_duplicates_go():
    left, right, twin = (100, 0, 150, 99), (250, 50, 300, 150), (101, 0, 150, 99)
    under_left, under_right = (100, 100, 160, 200), (240, 100, 300, 200)

    def couples(people, things):
        return {(pair.person, pair.object) for pair in judge(people, things)[1]}

    assert couples([left, right, twin], [under_right, under_left]) == {
        (left, under_left),
        (right, under_right),
    }
    assert couples([left, right], [BICYCLE]) == {(left, BICYCLE), (right, BICYCLE)}
    assert couples([left], [under_left, under_right]) == {(left, under_left), (left, under_right)}


spans = st.lists(st.integers(0, 20), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.builds(lambda x, y: (x[0], y[0], x[1], y[1]), spans, spans)


def raster(*boxes):
    mask = np.zeros((20, 20), bool)
    for x1, y1, x2, y2 in boxes:
        mask[y1:y2, x1:x2] = True
    return mask


@given(
    boxes,
    boxes,
    st.lists(boxes, max_size=2),
    st.lists(st.builds(Pair, boxes, boxes, st.just(CUP)), min_size=8, max_size=8),
)
def test_the_kept_labels_agree_with_counting_pixels(person, thing, layout, others):
    own, mask = Pair(person, thing, RIDE), raster(person, thing, *layout)
    target = replace(target_of(own, [own, *others]), layout=tuple(layout))
    assert target.kept == [
        p for p in others if all(mask[raster(b)].mean() <= 0.4 for b in (p.person, p.object))
    ]
