"""A1111's prompt syntax: `(more)`, `[less]`, `(exactly:1.3)`, `BREAK`, `<lora:name:scale>` and escapes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)"
_TAG = re.compile(r"<(?:lora|lyco):([^:<>]+)(?::([^<>]*))?>")
_PIECE = re.compile(
    rf"(?P<tag>{_TAG.pattern})|\\(?P<escaped>[()\[\]\\])|:\s*(?P<weight>{_NUMBER})\s*\)|(?P<next>\bBREAK\b)|.",
    re.DOTALL,
)
_UNSUPPORTED = {
    "Prompt editing": rf"(?<!\\)\[[^\[\]]*:\s*{_NUMBER}\s*\]",
    "Alternation": r"(?<!\\)\[[^\[\]|]*\|[^\[\]]*\]",
    "Composing prompts": r"\bAND\b",
    "A hypernetwork": r"<hypernet:[^<>]*>",
}
EMPHASIS = 1.1
MAX_WEIGHT = 100.0  # deep nesting would overflow


@dataclass(frozen=True)
class Phrase:
    """Text of one weight."""

    text: str
    weight: float
    positions: tuple[int, ...]  # where each of its characters is in the prompt


def parse(prompt: str) -> list[list[Phrase]]:
    """The phrases of each section that `BREAK` sets apart. LoRA tags are left out."""
    kept: list[tuple[str | None, int]] = []  # each character, or None for BREAK, with its position
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def close(bracket: str, factor: float) -> None:
        start = opened[bracket].pop()
        weights[start:] = [max(-MAX_WEIGHT, min(MAX_WEIGHT, weight * factor)) for weight in weights[start:]]

    for piece in _PIECE.finditer(prompt):
        text = piece[0]
        if text in opened:
            opened[text].append(len(kept))
        elif (text == ")" or piece["weight"]) and opened["("]:
            close("(", float(piece["weight"] or EMPHASIS))
        elif text == "]" and opened["["]:
            close("[", 1 / EMPHASIS)
        elif not piece["tag"]:
            group = "escaped" if piece["escaped"] else 0
            kept += (
                [(None, piece.start())]
                if piece["next"]
                else zip(piece[group], range(*piece.span(group)), strict=True)
            )
            weights += [1.0] * (len(kept) - len(weights))
    for bracket, factor in ("(", EMPHASIS), ("[", 1 / EMPHASIS):  # one left open holds to the end
        while opened[bracket]:
            close(bracket, factor)

    sections: list[list[Phrase]] = [[]]
    for weight, run in groupby(zip(kept, weights, strict=True), lambda each: each[0][0] and each[1]):
        characters = [character for character, _ in run]
        if weight is None:
            sections += [[] for _ in characters]
        else:
            text = "".join(str(character) for character, _ in characters)
            sections[-1].append(Phrase(text, float(weight), tuple(position for _, position in characters)))
    return sections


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


def unsupported(prompt: str) -> list[tuple[str, str]]:
    """Each feature of A1111's that the prompt uses and hoifast lacks, with the place where it does."""
    return [
        (name, match[0]) for name, pattern in _UNSUPPORTED.items() if (match := re.search(pattern, prompt))
    ]


def escaped(text: str) -> str:
    """The prompt in this syntax that reads as `text` does without it."""
    return re.sub(r"[()\[\]\\]", r"\\\g<0>", re.sub(r"\bBREAK\b", "break", text))
