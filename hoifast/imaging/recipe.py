"""How A1111 or ComfyUI made a picture, read from the text that they store in it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hoifast.imaging.reading import ImageSource, decode
from hoifast.imaging.recipe_text import recipe_chunks
from hoifast.prompts import escaped
from hoifast.request import PromptSyntax

NEGATIVE = "Negative prompt:"
FIELD = re.compile(r'(?:"(?:\\.|[^\\"])*+"?|[^,])++')  # up to a comma that is not in quotes
# The inputs through which text reaches a sampler in ComfyUI's graph.
TEXT_INPUT = re.compile(r"text(_[gl])?|clip_l|t5xxl|prompt|value|string(_[ab])?|conditioning(_\w+)?")


@dataclass(frozen=True)
class Recipe:
    prompt: str
    negative_prompt: str = ""
    fields: dict[str, str] = field(default_factory=dict)  # A1111's last line, such as {"Steps": "20"}


def read_recipe(source: ImageSource) -> Recipe | None:
    """The recipe that first made a picture, whatever hoifast did to it since. None if it has none."""
    chunks = recipe_chunks(decode(source))
    return parse_a1111(chunks.get("parameters", "")) or parse_comfyui(chunks.get("prompt", ""))


def stored_prompts(source: ImageSource, syntax: PromptSyntax = "a1111") -> tuple[str, str] | None:
    """The prompt and the negative prompt that describe a picture now: its last edit's, or its recipe's.

    Plain ones keep their meaning when they are read in `syntax`.
    """
    image = decode(source)
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        request = json.loads(image.info["hoifast"])["request"]
        written = escaped if request.get("prompt_syntax", "plain") == "plain" != syntax else str
        return written(request["prompt"]), written(request["negative_prompt"])
    recipe = read_recipe(image)
    return None if recipe is None else (recipe.prompt, recipe.negative_prompt)


def parse_a1111(text: str) -> Recipe | None:
    """The prompt, the negative prompt and a line of `Name: value` fields, which hoifast writes too."""
    if (line := _fields_line(text)) is None:
        return None
    fields = {}
    for entry in FIELD.findall(line[0]):
        name, colon, value = (part.strip() for part in entry.partition(":"))
        if value.startswith('"'):
            with suppress(ValueError):
                value = json.loads(value)
        if colon:
            fields[name] = value
    prompt, _, negative = ("\n" + text[: line.start()].replace("\r\n", "\n")).partition(f"\n{NEGATIVE}")
    return Recipe(prompt.strip(), negative.strip(), fields)


def with_field(text: str, entry: str) -> str:
    """A1111's text with one more field, as its extensions add theirs. Other text is left as it is."""
    line = _fields_line(text)
    return text if line is None else f"{text[: line.end()]}, {entry}{text[line.end() :]}"


def _fields_line(text: str) -> re.Match[str] | None:
    """A prompt may have such a line too, and extensions add other lines after it."""
    return [None, *re.finditer(r"^Steps: \d[^\r\n]*", text, re.MULTILINE)][-1]


def parse_comfyui(text: str) -> Recipe | None:
    """The prompts of the graph's sampler. Of several, one that starts from an empty latent made the scene."""
    try:
        graph = json.loads(text)
        samplers = [node for node in graph.values() if re.search("Sampler|Guider", node["class_type"])]
        samplers.sort(key=lambda node: not _starts_empty(graph, node))
        for node in samplers:
            if prompt := _text_into(graph, node, "positive"):
                return Recipe(prompt, _text_into(graph, node, "negative"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass  # other programs have a chunk of the same name
    return None


def _starts_empty(graph: dict[str, Any], sampler: dict[str, Any]) -> bool:
    link = sampler["inputs"].get("latent_image")
    return isinstance(link, list) and graph[str(link[0])]["class_type"].startswith("Empty")


def _text_into(graph: dict[str, Any], sampler: dict[str, Any], side: str) -> str:
    """Follows the links of one side, each a [node, output] pair, back to their text."""
    inputs, seen, texts = sampler["inputs"], set(), []
    pending = [inputs.get(side, inputs.get("conditioning") if side == "positive" else None)]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and value.strip():
            texts.append(value.strip())
        elif isinstance(value, list) and (name := str(value[0])) not in seen:
            seen.add(name)
            if graph[name]["class_type"] != "ConditioningZeroOut":
                inputs = graph[name]["inputs"]
                pending += [
                    inputs[key] for key in reversed(inputs) if key == side or TEXT_INPUT.fullmatch(key)
                ]
    return ", ".join(dict.fromkeys(texts))
