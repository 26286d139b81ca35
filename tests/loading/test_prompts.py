import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hoifast import prompts

TEXTS = st.lists(st.sampled_from([*"ab ()[]\\:|<>", "1.5", " BREAK ", "<lora:a:1>"])).map("".join)


def weights(prompt):
    return [
        [(phrase.text, round(phrase.weight, 4)) for phrase in section] for section in prompts.parse(prompt)
    ]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [  # the first seven have the weights that A1111 documents for them
        ("normal text", [("normal text", 1)]),
        ("an (important) word", [("an ", 1), ("important", 1.1), (" word", 1)]),
        ("(unbalanced", [("unbalanced", 1.1)]),
        (r"\(literal\]", [("(literal]", 1)]),
        ("(unnecessary)(parens)", [("unnecessaryparens", 1.1)]),
        ("[less]", [("less", 0.9091)]),
        (
            "(((house:1.3)) [on] a (hill:0.5)",
            [("house", 1.573), (" ", 1.1), ("on", 1), (" a ", 1.1), ("hill", 0.55)],
        ),
        ("smile :) 16:9)", [("smile :) 16:9)", 1)]),
        ("a<lora:ink (v2):0.5>b breakfast", [("ab breakfast", 1)]),
        ("(gone: 0 )", [("gone", 0)]),
    ],
)
def test_brackets_give_the_weights(prompt, expected):
    assert weights(prompt) == [expected]


def test_deep_nesting_gives_a_finite_weight():
    assert weights("(" * 9000 + "a") == weights(f"(a:{'9' * 9000})") == [[("a", prompts.MAX_WEIGHT)]]


def test_break_starts_a_section_and_keeps_the_weight():
    assert weights("(a BREAK b)") == [[("a ", 1.1)], [(" b", 1.1)]]


def test_tags_give_names_and_scales():
    tags = prompts.lora_tags("<lora:ink> <lyco:a b:-0.5> <lora:c:0.5:0.5> <lora:d:1:0.2>")
    assert {name: prompts.tag_scale(text) for name, text in tags.items()} == {
        "ink": 1,
        "a b": -0.5,
        "c": 0.5,
        "d": None,
    }


@settings(derandomize=True)
@given(TEXTS)
def test_every_character_knows_its_place_in_the_prompt(prompt):
    phrases = [phrase for section in prompts.parse(prompt) for phrase in section]
    assert all(phrase.text == "".join(prompt[at] for at in phrase.positions) for phrase in phrases)


@settings(derandomize=True)
@given(TEXTS.filter(lambda text: text and "<lora" not in text))
def test_an_escaped_text_reads_as_it_was_written(text):
    assert weights(prompts.escaped(text)) == [[(text.replace("BREAK", "break"), 1)]]


@pytest.mark.parametrize(
    "place",
    [
        "[cat:[dog]:0.5]",
        "[cat|[dog]]",
        "{cat|dog}",
        "__animals/cat__",
        "${cat}",
        "[SEP]",
        "ADDCOL",
        "embedding:x.pt",
    ],
)
def test_other_programs_syntax_is_named(place):
    assert [found for _, found in prompts.unsupported(f"a person, {place}, by a lake")] == [place]


def test_ordinary_prompts_use_nothing_unsupported():
    assert not prompts.unsupported(
        r"a (person:1.2), [hat], >_<, @_@, snake_case__name, 3:4, \[a|b\], rating:safe"
    )
