"""Reads the prompts and settings of a ComfyUI graph, by following its links back from the saved picture.

A link is a [node, output] pair. Text that a node may have changed on its way is never guessed.
"""

import re
from functools import cache
from typing import Any

from hoifast.request import MAX_PROMPT

MAX_NODES = 5_000
_PICTURE = re.compile(r"latent(_image)?|images?|samples")  # the input that a sampler starts from
_TEXT = re.compile(r"(text|string|prompt)_?\w?|clip_[lg]|t5xxl|value|source", re.IGNORECASE)
_CONDITIONING = re.compile(r"conditioning(_\w+)?|guider|\w*pipe")
_SIDES = {side: re.compile(rf"{side}(_prompt)?") for side in ("positive", "negative")}
_AREA = re.compile("SetArea|SetMask|SetProperties|Couple|Regional")


class Unreadable(ValueError):
    pass


class Graph:
    """Raises `Unreadable`, or whatever a graph of the wrong shape makes Python raise."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.nodes = {name: node for name, node in stored.items() if isinstance(node, dict)}
        self.nodes = {name: node for name, node in self.nodes.items() if "class_type" in node}
        self.has_areas = False  # whether prompts for parts of the picture were left out
        self._first_samplers = cache(self._find_first_samplers)
        self._prompt, self._string = cache(self._find_prompt), cache(self._find_string)

    def read(self) -> tuple[str, str, dict[str, Any]]:
        """The prompts of the sampler that made the scene, and the inputs of all that leads to it."""
        if len(self.nodes) > MAX_NODES:
            raise Unreadable
        savers = [name for name, node in self.nodes.items() if "save" in node["class_type"].lower()]
        samplers = sorted(set().union(*map(self._first_samplers, savers or self.nodes)))
        if len({self._prompt(name, "positive") for name in samplers}) != 1:
            raise Unreadable  # nothing says which of them made this picture
        prompt, negative = (self._prompt(samplers[0], side) for side in _SIDES)
        negative = "" if negative == prompt else negative  # as in an edit that is guided toward its picture
        return prompt, negative, self._settings(samplers[0])

    def _inputs(self, name: str) -> dict[str, Any]:
        inputs = self.nodes[name]["inputs"]
        if "on_true" in inputs or "on_false" in inputs:  # ComfyUI's own switch
            is_on = inputs["switch"]
            is_on = self._inputs(str(is_on[0]))["value"] if isinstance(is_on, list) else is_on
            return {"value": inputs["on_true" if is_on else "on_false"]}
        return inputs

    def _links(self, name: str) -> dict[str, str]:
        links = {key: str(each[0]) for key, each in self._inputs(name).items() if each and type(each) is list}
        return {key: node for key, node in links.items() if node in self.nodes}

    def _find_first_samplers(self, name: str) -> frozenset[str]:
        """Later samplers enlarge or touch up their picture, often with a prompt such as "sharp details"."""
        links, kind = self._links(name), self.nodes[name]["class_type"]
        samples = "guider" in links or bool(re.search("Sampler|CFGGuider", kind) and "negative" in links)
        samples |= "positive" in links and bool(re.search("Sampler|Detailer|Upscale", kind))
        before = [node for key, node in links.items() if not samples or _PICTURE.fullmatch(key)]
        return frozenset().union(*map(self._first_samplers, before)) or frozenset([name] if samples else [])

    def _find_prompt(self, name: str, side: str) -> str:
        """The text in a node's conditioning."""
        kind, inputs, links = self.nodes[name]["class_type"], self._inputs(name), self._links(name)
        if kind == "ConditioningZeroOut":
            return ""
        if _AREA.search(kind) or kind == "GLIGENTextBoxApply":
            self.has_areas = True
            return self._prompt(links["conditioning_to"], side) if "conditioning_to" in links else ""
        if re.search("Switch|Select", kind) and list(inputs) != ["value"]:
            raise Unreadable
        own = [key for key in inputs if _SIDES[side].fullmatch(key) or (key, side) == ("cond1", "positive")]
        if not own and side == "negative" and re.search("Sampler|Guider", kind) and "guider" not in links:
            return ""
        keys = own or [key for key in inputs if key == "populated_text"]  # what a wildcard became
        keys = keys or [key for key in inputs if _CONDITIONING.fullmatch(key) or _TEXT.fullmatch(key)]
        if not keys:
            raise Unreadable
        is_text = "Encode" in kind or "clip" in inputs or "opt_clip" in inputs
        texts = [
            self._prompt(links[key], side)
            if key in links and not (is_text and _TEXT.fullmatch(key))
            else self._text(inputs[key]).strip()
            for key in keys
        ]
        return _joined(", ", list(dict.fromkeys(filter(None, texts))))

    def _text(self, value: Any) -> str:
        return value if isinstance(value, str) else self._string(str(value[0]))

    def _find_string(self, name: str) -> str:
        """The text that a node gives, if it only holds or joins text."""
        inputs = dict(self._inputs(name))
        if "populated_text" in inputs:
            return self._text(inputs["populated_text"])
        if self.nodes[name]["class_type"].startswith("ShowText"):  # it also holds the last run's text
            return self._text(inputs["text"])
        delimiter, _ = self._text(inputs.pop("delimiter", ", ")), inputs.pop("clean_whitespace", None)
        if not inputs or not all(map(_TEXT.fullmatch, inputs)):
            raise Unreadable
        return _joined(delimiter, [text for key in sorted(inputs) if (text := self._text(inputs[key]))])

    def _settings(self, sampler: str) -> dict[str, Any]:
        settings: dict[str, Any] = {"loras": []}
        names, seen = [sampler], {sampler}
        for name in names:  # the nearest first
            inputs = self._inputs(name)
            settings = {key: each for key, each in inputs.items() if type(each) is not list} | settings
            if "lora_name" in inputs:
                settings["loras"].append((inputs["lora_name"], inputs.get("strength_model", 1)))
            stack = [each for each in inputs.values() if isinstance(each, dict) and each.get("on")]  # rgthree
            settings["loras"] += [(each["lora"], each["strength"]) for each in stack if "lora" in each]
            names += (new := [node for node in dict.fromkeys(self._links(name).values()) if node not in seen])
            seen.update(new)
        return settings


def _joined(delimiter: str, texts: list[str]) -> str:
    if sum(len(text) + len(delimiter) for text in texts) > 2 * MAX_PROMPT:  # each node could double it
        raise Unreadable
    return delimiter.join(texts)
