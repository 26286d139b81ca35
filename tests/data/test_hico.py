import csv
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_V2_Weights

from hoifast import InputError
from hoifast.boxes import iou
from hoifast.data.categories import CATEGORIES, COCO_IDS, SPLITS, find, prompt_for
from hoifast.data.hico import Labelled, Pair, group_pairs, read_hico, to_fredzzhang, to_ppdm
from hoifast.files import inside
from tests.support.checkpoints import SHARED, needs_shared

RIDE, SIT = find("ride", "bicycle"), find("sit on", "bicycle")
corners = st.tuples(*[st.integers(0, 50)] * 2, *[st.integers(51, 99)] * 2)
pairs = st.builds(Pair, corners, corners, st.sampled_from(CATEGORIES))


def saved(folder, content, encoding="utf-8"):
    (path := folder / "labels.json").write_text(json.dumps(content), encoding)
    return path


def test_the_table_has_the_published_counts():
    assert len(CATEGORIES) == 600
    assert sum(category.train_pairs < 10 for category in CATEGORIES) == 138
    assert [sum(split in c.splits for c in CATEGORIES) for split in SPLITS] == [91, 46, 10]
    names = MaskRCNN_ResNet50_FPN_V2_Weights.DEFAULT.meta["categories"]
    assert len(COCO_IDS) == 80
    assert all(names[number] == name for name, number in COCO_IDS.items())


@needs_shared
def test_the_table_agrees_with_the_outside_one():
    with (SHARED / "hico_categories.csv").open() as file:
        for row, category in zip(csv.DictReader(file), CATEGORIES, strict=True):
            assert find(row["verb"], row["object"]) is category
            assert (category.id, category.train_pairs) == (int(row["hoi_id"]), int(row["train_instances"]))
            assert ";".join(f"H-{split[6].upper()}" for split in category.splits) == row["benchmark_split"]


@needs_shared
def test_prompts_differ_from_the_published_ones_only_in_spelling_and_articles():
    corrections = {
        "A photo": "a photo",
        **{f" {v}ing ": f" {v}{v[-1]}ing " for v in ("drag", "flip", "hit", "stab", "stir", "tag", "zip")},
        **{f" a {thing}": f" {thing}" for thing in ("broccoli", "scissors", "skis")},
    }
    published = json.loads((SHARED / "hicodet/prompts.json").read_text())
    for prompt, category in zip(published, CATEGORIES, strict=True):
        for wrong, right in corrections.items():
            prompt = prompt.replace(wrong, right)
        assert category.prompt == prompt


def test_a_prompt_names_every_verb_once():
    verbs = ["ride", "no_interaction", "sit_on", "ride", "straddle"]
    assert (
        prompt_for(verbs, "elephant") == "a photo of a person riding, sitting on and straddling an elephant"
    )


@needs_shared
def test_the_real_test_set_survives_both_formats(tmp_path):
    path = SHARED / "hicodet/instances_test2015.json"
    images, original = read_hico(path), json.loads(path.read_text())
    assert len(images) == 9658
    assert images[0].pairs[0] == Pair((319, 305, 359, 349), (147, 344, 376, 414), find("sit_on", "bench"))
    again = read_hico(saved(tmp_path, [to_ppdm(image) for image in images]))
    assert again == images
    assert json.loads(json.dumps(to_fredzzhang(again))) == original


@given(st.lists(st.lists(pairs, max_size=4), max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_labels_survive_both_formats_however_they_are_encoded(tmp_path_factory, lists, encoding):
    folder = tmp_path_factory.mktemp("labels")
    images = [Labelled(f"é{k}.jpg", tuple(each), (100, 120)) for k, each in enumerate(lists)]
    for content in to_fredzzhang(images), [to_ppdm(image) for image in images]:
        assert read_hico(saved(folder, content, encoding)) == images


def test_ppdm_test_files_need_no_interaction_ids_or_sizes(tmp_path):
    entry = {
        "file_name": "a.jpg",
        "annotations": [{"bbox": [1, 1, 5, 9], "category_id": 1}, {"bbox": [0, 3, 8, 9], "category_id": "2"}],
        "hoi_annotation": [{"subject_id": 0, "object_id": "1", "category_id": 77}],
    }
    assert read_hico(saved(tmp_path, [entry])) == [
        Labelled("a.jpg", (Pair((0, 0, 5, 9), (0, 2, 8, 9), RIDE),))
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": [], "annotations": []}, "holds no HICO-DET"),
        ([{"file_name": "a", "annotations": [], "hoi_annotation": []}, {}], "image 2 of .* 'annotations'"),
        ({"filenames": ["a"], "size": [], "annotation": []}, "image 1 of"),
        ([7], "image 1 of"),
    ],
)
def test_other_files_are_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_hico(saved(tmp_path, content))


@pytest.mark.parametrize("name", ["../a.jpg", "/etc/a.jpg", "x/../../a.jpg", "..\\a.jpg", "C:\\a.jpg"])
def test_names_stay_inside_their_folder(tmp_path, name):
    assert inside(tmp_path, "train\\a.jpg") == tmp_path / "train/a.jpg"
    with pytest.raises(InputError, match="leaves"):
        inside(tmp_path, name)


def test_pairs_group_when_both_boxes_match():
    person, bicycle = (0, 0, 10, 20), (0, 10, 20, 20)
    ride, sit = Pair(person, bicycle, RIDE), Pair((1, 0, 11, 20), bicycle, SIT)
    other_person, horse = Pair((6, 0, 16, 20), bicycle, RIDE), Pair(person, bicycle, find("ride", "horse"))
    assert iou(ride.person, sit.person) == 9 / 11
    assert group_pairs([ride, other_person, horse, sit]) == [(ride, sit), (other_person,), (horse,)]


@given(st.lists(pairs, max_size=8))
def test_grouping_keeps_every_pair(given_pairs):
    assert Counter(pair for group in group_pairs(given_pairs) for pair in group) == Counter(given_pairs)
