"""Annotation files as tools and people really write them are read rightly, counted, or refused."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hoifast import InputError
from hoifast.data import coco
from hoifast.data.categories import CATEGORIES, OBJECTS, VERBS, find, gerund, object_key
from hoifast.data.hico import Labelled, Pair, parse_hico, read_hico, to_fredzzhang, to_ppdm

HOLD_CUP, KICK = find("hold", "cup"), find("kick", "sports ball")
IMAGES = [
    Labelled(f"{k}.jpg", (Pair((9, 9, 60, 90), (70, 50, 95, 80), (HOLD_CUP, KICK)[k % 2]),), (100, 100))
    for k in range(40)
]


def ppdm(change=lambda entry: None, count=40):
    content = [to_ppdm(image) for image in IMAGES]
    for entry in content[:count]:
        change(entry)
    return content


def shifted(key, by, part="hoi_annotation"):
    return lambda entry: [
        each.update({name: each[name] + by for name in key.split()}) for each in entry[part]
    ]


def reboxed(change):
    return lambda entry: [each.update(bbox=change(*each["bbox"])) for each in entry["annotations"]]


def instances(count=40, **changes):
    sound = {"category_id": 2, "bbox": [60, 60, 30, 20], "iscrowd": 0}
    return {
        "images": [{"id": k, "file_name": f"{k}.jpg", "width": 100, "height": 100} for k in range(1, 41)],
        "categories": [{"id": 1, "name": "fork"}, {"id": 2, "name": "cup"}, {"id": 3, "name": "bowl"}],
        "annotations": [sound | {"image_id": k + 1} | (changes if k < count else {}) for k in range(40)],
    }


FAULTS = [
    (shifted("subject_id object_id", 1), "count from 0"),
    (shifted("category_id", -1), "none of HICO-DET's|off by one"),
    (shifted("hoi_category_id", -1), "off by one"),
    (shifted("category_id", -1, "annotations"), "not a person"),
    (reboxed(lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1]), "not x1, y1, x2, y2"),
    (reboxed(lambda *box: [each / 100 for each in box]), "fractions"),
    (reboxed(lambda *box: [each * 3 for each in box]), "outside its image"),
    (reboxed(lambda *box: [*box[:3], float("nan")]), "not finite"),
]


@pytest.mark.parametrize(("change", "cause"), FAULTS)
def test_a_fault_in_one_pair_is_counted_and_in_every_pair_is_refused(change, cause, caplog):
    read = parse_hico(ppdm(change, count=1), "a.json")
    assert read == [Labelled("0.jpg", (), (100, 100)), *IMAGES[1:]]
    assert "1 of the 40 pairs in a.json are left out" in caplog.text and "first at 0.jpg" in caplog.text
    with pytest.raises(InputError, match=f"40 of the 40 pairs .*({cause})"):
        parse_hico(ppdm(change), "a.json")


def test_verb_and_object_decide_over_a_data_sets_own_interaction_ids(caplog):
    assert parse_hico(ppdm(lambda e: e["hoi_annotation"][0].update(hoi_category_id=1)), "a.json") == IMAGES
    assert "40 pairs in a.json have an interaction id that is not HICO-DET's" in caplog.text

    content = to_fredzzhang(IMAGES) | {"verbs": ["hold", "kick"], "objects": ["cup", "sports_ball"]}
    for k, entry in enumerate(content["annotation"]):
        entry.update(dict.fromkeys(("verb", "object", "hoi"), [k % 2]))  # noqa: RUF024
    assert parse_hico(content, "b.json") == IMAGES


def test_an_image_that_is_listed_twice_is_named(caplog):
    assert parse_hico([*ppdm(), to_ppdm(IMAGES[3])], "a.json") == IMAGES
    assert "listed a second time (first at 3.jpg)" in caplog.text


@pytest.mark.parametrize("unknown", [None, 0])
def test_an_image_needs_no_size(unknown):
    assert parse_hico(ppdm(lambda entry: entry.update(width=unknown, height=unknown)), "a")[0].size is None
    content = instances()
    content["images"][0].update(width=unknown, height=unknown)
    assert [each.size for each in coco.parse_instances(content, "a")] == [None, *[(100, 100)] * 39]


@settings(derandomize=True, max_examples=60)
@given(st.sampled_from(FAULTS), st.integers(0, 40))
def test_no_fault_ever_gives_a_wrong_pair(fault, count):
    try:
        read = parse_hico(ppdm(fault[0], count), "a.json")
    except InputError:
        assert count > 2
    else:
        assert count <= 2 and [each for each in read if each.pairs] == IMAGES[count:]


def test_cvats_brush_masks_are_objects_and_other_crowds_are_counted(caplog):
    clean = coco.parse_instances(instances(), "a.json")
    assert coco.parse_instances(instances(iscrowd=1, attributes={"occluded": False}), "a.json") == clean
    assert coco.parse_instances(instances(category_id="2"), "a.json") == clean and not caplog.text
    assert coco.parse_instances(instances() | {"categories": [{"id": 2, "name": "\xa0cup "}]}, "a") == clean
    assert coco.parse_instances(instances(30, iscrowd=1), "a.json") == clean[30:]
    assert "30 of the 40 objects in a.json are left out as crowds" in caplog.text
    with pytest.raises(InputError, match="every object as a crowd"):
        coco.parse_instances(instances(iscrowd=1), "a.json")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bbox": []}, "no bbox"),
        ({"bbox": [60, 60, 90, 80]}, "may not be x, y, width, height"),
        ({"bbox": [0.6, 0.6, 0.3, 0.2]}, "fractions"),
        ({"image_id": 99}, "does not list its image"),
        ({"category_id": 9}, "does not list its category"),
    ],
)
def test_a_fault_in_one_object_is_counted_and_in_every_object_is_refused(changes, cause, caplog):
    assert len(coco.parse_instances(instances(1, **changes), "a.json")) == 39 and cause in caplog.text
    with pytest.raises(InputError, match=cause):
        coco.parse_instances(instances(**changes), "a.json")


def test_ids_that_would_mislabel_the_other_objects_are_refused():
    from_zero, merged = instances(1, category_id=0), instances()
    with pytest.raises(InputError, match="category_id seems to be too low by one"):
        coco.parse_instances(from_zero, "a.json")
    merged["images"].append(copy.copy(merged["images"][0]) | {"file_name": "other.jpg"})
    with pytest.raises(InputError, match="more than one image with the id 1"):
        coco.parse_instances(merged, "a.json")


def test_a_trailing_comma_and_an_empty_name_are_refused_in_plain_words(tmp_path):
    (file := tmp_path / "a.json").write_text('[\n{"file_name": "a.png"},\n]')
    with pytest.raises(InputError, match=r"line 3, column 1: a comma before the closing bracket"):
        read_hico(file)
    with pytest.raises(InputError, match=r"its category has an empty name .*category 2"):
        coco.parse_instances(instances() | {"categories": [{"id": 2, "name": " "}]}, "a.json")


def test_every_form_of_a_verb_has_one_gerund():
    thirds = {"rides": "ride", "carries": "carry", "ties": "tie", "washes": "wash", "kisses": "kiss"}
    thirds |= {"sits on": "sit_on", "lassoes": "lasso", "uses": "use", "squeezes": "squeeze", "flies": "fly"}
    assert all(gerund(third) == gerund(verb) for third, verb in thirds.items())
    assert all(gerund(gerund(verb)) == gerund(verb) for verb in VERBS)
    assert len({(gerund(each.verb), object_key(each.object)) for each in CATEGORIES}) == 600
    assert {object_key(name) for name in ("Sofa", "diningtable", "tvmonitor")} <= set(
        map(object_key, OBJECTS)
    )
