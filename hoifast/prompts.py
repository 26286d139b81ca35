"""A1111's prompt syntax: `(more)`, `[less]`, `(exactly:1.3)`, `BREAK`, `<lora:name:scale>` and escapes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from hoifast.errors import Message, Option

_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)"
_TAG = re.compile(r"<(?:lora|lyco):([^:<>]+)(?::([^<>]*))?>")
_PIECE = re.compile(
    rf"(?P<tag>{_TAG.pattern})|\\(?P<escaped>[()\[\]\\])|:\s*(?P<weight>{_NUMBER})\s*\)|(?P<next>\bBREAK\b)|.",
    re.DOTALL,
)
_INNER = r"(?:[^\[\]]|\[[^\[\]]*\])"  # inside brackets: a character, or other brackets
_UNSUPPORTED = {
    "Prompt editing": rf"(?<!\\)\[{_INNER}*:\s*{_NUMBER}\s*\]",
    "Alternation": rf"(?<!\\)\[(?:(?!\|){_INNER})*+\|{_INNER}*+\]",
    "Composing prompts": r"\bAND\b",
    "A hypernetwork": r"<hypernet:[^<>]*>",
    "A wildcard": r"\{[^{}|]*\|[^{}]*\}|(?<!\w)__[\w*][\w*/ -]{0,99}__|<(?:random|wildcard)\b[^<>]*>",
    "A template": r"\$\{[^{}]*\}|\{%[^{}]*%\}",
    "A prompt for each person": r"\[SEP\]|\[SKIP\]|\bADD(?:COL|ROW|COMM|BASE)\b|<region:[^<>]*>",
    "NovelAI's weighting": r"(?<!\$)\{[^{}|%]+\}|\d::",
    "ComfyUI's prefix for an embedding": r"\bembedding:[^\s,:)]+",
}
_FACTORS = {"(": 1.1, "[": 1 / 1.1}
MAX_WEIGHT = 100.0  # deep nesting would overflow


@dataclass(frozen=True)
class Phrase:
    """Text of one weight."""

    text: str
    weight: float
    positions: tuple[int, ...]  # where each of its characters is in the prompt


def parse(prompt: str) -> list[list[Phrase]]:
    """The phrases of each section that `BREAK` sets apart. LoRA tags are left out."""
    pieces = list(_PIECE.finditer(prompt))
    factors, closers = _brackets(pieces)
    products = {bracket: [1.0] for bracket in _FACTORS}  # of the open brackets of each kind
    sections: list[list[tuple[float, int]]] = [[]]  # each character's weight and position
    for index, piece in enumerate(pieces):
        if index in factors:
            products[piece[0]].append(_bounded(products[piece[0]][-1] * factors[index]))
        elif index in closers:
            products[closers[index]].pop()
        elif piece["next"]:
            sections.append([])
        elif not piece["tag"]:
            weight = _bounded(products["("][-1] * products["["][-1])
            sections[-1] += [(weight, at) for at in range(*piece.span("escaped" if piece["escaped"] else 0))]

    def phrase(weight: float, run: Iterable[tuple[float, int]]) -> Phrase:
        positions = tuple(at for _, at in run)
        return Phrase("".join(prompt[at] for at in positions), weight, positions)

    return [[phrase(*each) for each in groupby(section, itemgetter(0))] for section in sections]


def _brackets(pieces: list[re.Match[str]]) -> tuple[dict[int, float], dict[int, str]]:
    """By index: each opening bracket's factor, and what each closing one closes. Others are text."""
    factors, closers = {}, {}
    opened: dict[str, list[int]] = {bracket: [] for bracket in _FACTORS}
    for index, piece in enumerate(pieces):
        closes = "(" if piece["weight"] else {")": "(", "]": "["}.get(piece[0])
        if piece[0] in opened:
            opened[piece[0]].append(index)
            factors[index] = _FACTORS[piece[0]]  # one left open holds to the end
        elif closes and opened[closes]:
            closers[index] = closes
            factors[opened[closes].pop()] = _bounded(float(piece["weight"] or _FACTORS[closes]))
    return factors, closers


def _bounded(weight: float) -> float:
    return max(-MAX_WEIGHT, min(MAX_WEIGHT, weight))


def without_tags(prompt: str) -> str:
    """With spaces in their place, so that every other character keeps its position."""
    return _TAG.sub(lambda tag: " " * len(tag[0]), prompt)


def lora_tags(prompt: str) -> dict[str, str]:
    """Each tag's name, and its scale as it was written."""
    return {name.strip(): scale.strip() or "1" for name, scale in _TAG.findall(prompt)}


def with_lora_tags(prompt: str, loras: Iterable[tuple[str, float]]) -> str:
    """`prompt` with a tag for each (name, scale), in place of the tags that it had."""
    tags = "".join(f" <lora:{name}:{scale:g}>" for name, scale in loras)
    return (_TAG.sub("", prompt).rstrip() if _TAG.search(prompt) else prompt) + tags


def tag_scale(text: str) -> float | None:
    """None unless the tag has one scale for both the text encoder and the U-Net."""
    scales = {float(each) if re.fullmatch(_NUMBER, each.strip()) else None for each in text.split(":")}
    return scales.pop() if len(scales) == 1 else None


def unmet_tags(prompt: str, name: str, merged: Mapping[str, float]) -> Iterator[Message]:
    """A note for each tag that differs from the scales of the `merged` LoRAs. `name` is the prompt's."""
    for lora, scale in lora_tags(prompt).items():
        if tag_scale(scale) != (actual := merged.get(lora, 0)):
            state = f"is merged at {actual:g}" if actual else "is not loaded"
            yield Message(
                f"The {name} asks for the LoRA {lora} at {scale}, but it {state}. LoRAs are chosen with ",
                Option("loras"),
                " when the model is loaded.",
            )


def unsupported(prompt: str) -> list[tuple[str, str]]:
    """Each feature of A1111's that the prompt uses and hoifast lacks, with the place where it does."""
    return [
        (name, match[0]) for name, pattern in _UNSUPPORTED.items() if (match := re.search(pattern, prompt))
    ]


def escaped(text: str) -> str:
    """The prompt in this syntax that reads as `text` does without it."""
    return re.sub(r"[()\[\]\\]", r"\\\g<0>", re.sub(r"\bBREAK\b", "break", text))
