import csv

import pytest

from hoifast.perception.naming import named_labels
from tests.support.checkpoints import SHARED, needs_shared


@pytest.mark.parametrize(
    ("prompt", "labels", "expected"),
    [
        ("A person riding a HORSE.", ["horse", "dog"], ["horse"]),
        ("a person on a carpet with a caterpillar", ["car", "cat"], []),
        ("a person eating a hot dog", ["dog"], []),
        ("a person eating hot-dogs beside a dog", ["dog", "hot dog"], ["hot dog", "dog"]),
        ("a person hugging a teddy_bear", ["bear", "teddy bear"], ["teddy bear"]),
        ("a person holding a teddy bear", ["bear", "teddy_bear"], ["teddy_bear"]),
        ("swinging a baseball bat", ["sports ball", "baseball bat"], ["baseball bat"]),
        (
            "knives, benches, puppies and mice",
            ["mouse", "dog", "bench", "knife"],
            ["knife", "bench", "dog", "mouse"],
        ),
        (
            "on a motorbike with a phone",
            ["cell phone", "bicycle", "motorcycle"],
            ["motorcycle", "cell phone"],
        ),
        ("riding a bike", ["motorcycle"], ["motorcycle"]),
        ("kicking a sports ball", ["ball"], ["ball"]),
        ("kicking a football", ["football", "basketball"], ["football"]),
        ("a man hugging a child on a bench", ["person", "bench"], ["person", "bench"]),
        ("a man and a woman riding a horse", ["person", "horse"], ["horse", "person"]),
        ("two people dancing", ["person", "bench"], ["person"]),
        ("a person dancing", ["person", "bench"], []),
        ("一个人 骑 马", ["马", ""], ["马"]),
        ("", [], []),
    ],
)
def test_a_prompt_names_its_objects_in_order(prompt, labels, expected):
    assert named_labels(prompt, labels) == [{label} for label in expected]


def test_a_word_may_fit_two_classes():
    assert named_labels("a bike", ["bicycle", "motorcycle", "car"]) == [{"bicycle", "motorcycle"}]


@needs_shared
def test_each_hico_det_category_names_its_object_first():
    with (SHARED / "hico_categories.csv").open() as file:
        rows = list(csv.DictReader(file))
    labels = {row["object"] for row in rows}
    for row in rows:
        verb = "and" if row["verb"] == "no_interaction" else f"{row['verb']}ing"
        assert named_labels(f"a photo of a person {verb} a {row['object']}", labels)[0] == {row["object"]}


def test_a_loras_name_is_not_the_object():
    prompt = "<lora:pony_style:0.8> a woman holding an (umbrella:1.2)"
    assert named_labels(prompt, ["person", "horse", "umbrella"]) == [{"umbrella"}]
