"""Which of a detector's labels a prompt names."""

import re
from collections.abc import Iterable, Iterator, Sequence

from hoifast.prompts import without_tags

Phrase = tuple[str, ...]

PERSON = "person"

# Other words for COCO's classes. A class whose name holds another's ("hot dog") is listed even with none,
# so that its words are taken whether or not it was detected.
SYNONYMS = {
    PERSON: ["man", "woman", "child", "kid", "boy", "girl"],
    "airplane": ["aeroplane", "plane"],
    "baseball bat": ["bat"],
    "baseball glove": ["glove", "mitt"],
    "bicycle": ["bike"],
    "boat": ["canoe", "kayak", "ship"],
    "cat": ["kitten"],
    "cell phone": ["cellphone", "phone", "smartphone"],
    "couch": ["sofa"],
    "cow": ["bull", "calf", "cattle"],
    "cup": ["mug"],
    "dining table": ["table"],
    "dog": ["puppy"],
    "donut": ["doughnut"],
    "fire hydrant": ["hydrant"],
    "hair drier": ["hair dryer", "hairdryer"],
    "handbag": ["bag", "purse"],
    "horse": ["pony"],
    "hot dog": ["hotdog"],
    "motorcycle": ["bike", "motor bike", "motorbike", "scooter"],
    "potted plant": ["plant"],
    "refrigerator": ["fridge"],
    "sheep": ["lamb"],
    "skis": ["ski"],
    "sports ball": ["ball", "baseball", "basketball", "football", "volleyball"],
    "teddy bear": ["teddy"],
    "tennis racket": ["racket", "racquet"],
    "tv": ["television"],
    "wine glass": ["glass"],
}
IRREGULAR_PLURALS = {
    "calf": "calves",
    "child": "children",
    "knife": "knives",
    "man": "men",
    "mouse": "mice",
    "person": "people",
    "woman": "women",
}


def words(text: str) -> Phrase:
    return tuple(re.findall(r"[^\W_]+", text.casefold()))


def is_person(label: str) -> bool:
    return words(label) == (PERSON,)


def prompt_for(people: int, objects: Sequence[str]) -> str:
    """For a picture that has none, from what was detected in it."""
    things = [f"{'an' if label[:1] in 'aeiou' else 'a'} {label}" for label in objects if not is_person(label)]
    return " with ".join([f"a photo of {'people' if people > 1 else 'a person'}", *things[:1]])


def named_labels(prompt: str, labels: Iterable[str]) -> list[set[str]]:
    """What the prompt may mean as the object, likeliest first. Each entry is the labels that one phrase fits.

    Things come in the prompt's order. The first person named is the subject, and so is one joined to it by
    "and"; any other ("a man hugging a child") takes its place among the things. People who are only
    subjects come last, if there are several ("two people dancing").
    """
    tokens = words(without_tags(prompt))  # <lora:pony_style:1> names no horse
    named: list[set[str]] = []
    subjects: list[set[str]] = []
    previous_end = 0
    for start, end, plural, fitting in _mentions(tokens, set(labels)):
        if any(map(is_person, fitting)) and (not subjects or "and" in tokens[previous_end:start]):
            subjects += [fitting] * (2 if plural else 1)
        elif fitting:
            named.append(fitting)
        previous_end = end
    return named + subjects[1:2]


def _mentions(tokens: Phrase, labels: set[str]) -> Iterator[tuple[int, int, bool, set[str]]]:
    """(start, end, whether plural, labels) of each known phrase, taking the longest at each word."""
    labelled: dict[Phrase, set[str]] = {}
    for label in filter(words, labels):
        labelled.setdefault(words(label), set()).add(label)
    fits: dict[Phrase, set[str]] = {}
    for name, others in SYNONYMS.items():
        group = {words(each) for each in (name, *others)}
        # A detector may use a synonym as its label ("ball"). One that two classes share belongs to both.
        members = {label for phrase in group for label in labelled.get(phrase, ())}
        for phrase in group:
            fits.setdefault(phrase, set()).update(members)
    fits |= labelled  # a label's own name means no other label
    singular = {plural: phrase for phrase in fits for plural in _plurals(phrase)} | {p: p for p in fits}

    longest = max(map(len, singular))
    start = 0
    while start < len(tokens):
        for end in range(min(start + longest, len(tokens)), start, -1):
            if known := singular.get(tokens[start:end]):
                yield start, end, known != tokens[start:end], fits[known]
                break
        start = end  # one word on, where nothing matched


def _plurals(phrase: Phrase) -> list[Phrase]:
    *head, last = phrase
    regular = re.sub(r"(?<=[^aeiou])y$", "ie", last) + ("es" if re.search(r"([sxz]|[cs]h)$", last) else "s")
    return [(*head, form) for form in (regular, IRREGULAR_PLURALS.get(last, regular))]
