"""How a picture was made, read from the text that A1111, ComfyUI or another program stored in it."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any

from hoifast import prompts
from hoifast.imaging.comfyui import Graph
from hoifast.imaging.origin import Origin, stem
from hoifast.imaging.reading import ImageSource, read_chunks, read_photo
from hoifast.imaging.recipe_text import as_utf8
from hoifast.request import MAX_PROMPT

NEGATIVE = "Negative prompt:"
FIELD = re.compile(r'(?:"(?:\\.|[^\\"])*+"?|[^,])++')  # up to a comma that is not in quotes
MALFORMED = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError
# A1111's name for a setting, and other programs' keys for it, in lower case and without `_`.
_KEYS = {
    "Prompt": ("positiveprompt", "prompt", "c"),
    "Negative": ("negativeprompt", "negative", "uc"),
    "Steps": ("steps", "numinferencesteps"),
    "CFG scale": ("cfgscale", "guidancescale", "cfg", "scale"),
    "Seed": ("seed", "noiseseed"),
    "Model": ("ckptname", "unetname", "model", "basemodelname"),
    "Model hash": ("modelhash", "basemodelhash"),
    "Clip skip": ("clipskip", "stopatcliplayer", "clipstopatlayer"),
}


@dataclass(frozen=True)
class Recipe:
    prompt: str  # empty if there was none, or it could not be read for certain
    negative_prompt: str = ""
    fields: dict[str, str] = field(default_factory=dict)  # by A1111's names, such as {"Steps": "20"}
    loras: tuple[tuple[str, float], ...] = ()  # besides the prompt's tags
    has_areas: bool = False  # it also had prompts for single people or areas, which are left out
    is_a1111: bool = True  # so its seed and sampler mean what they do there

    @property
    def origin(self) -> Origin:
        """Its `model` is empty if the recipe names none."""
        fields = self.fields

        def listed(name: str) -> dict[str, str]:
            entries = (entry.rpartition(":") for entry in fields.get(name, "").split(",") if ":" in entry)
            return {key.strip(): value.strip() for key, _, value in entries}

        tags = ((name, prompts.tag_scale(text)) for name, text in prompts.lora_tags(self.prompt).items())
        scales = {name: at for name, at in (*self.loras, *tags) if at is not None and math.isfinite(at)}
        skip = re.fullmatch(r"-?(\d{1,2})", fields.get("Clip skip", ""), re.ASCII)
        return Origin(
            model=fields.get("Model", ""),
            model_hash=fields.get("Model hash", "").lower() or None,
            loras=tuple(scales.items()),
            lora_hashes=tuple(map(listed("Lora hashes").get, scales)),
            vae=fields.get("VAE"),
            vae_hash=fields.get("VAE hash"),
            clip_skip=int(skip[1]) if skip and int(skip[1]) > 1 else None,
            embeddings=tuple(listed("TI hashes").items()),
            engine="A1111" if self.is_a1111 else "",
            dtype="",
        )


def read_recipe(source: ImageSource) -> Recipe | None:
    """The recipe that first made a picture, whatever hoifast did to it since. None if none can be read."""
    chunks = read_chunks(read_photo(source))
    chunks = {name: as_utf8(text) for name, text in chunks.items() if not name.startswith("hoifast")}
    texts = [chunks.pop("prompt", ""), chunks.pop("parameters", ""), *chunks.values()]
    found = [recipe for text in texts for recipe in _recipes_in(text)]
    if "negative_prompt" in chunks:  # Easy Diffusion has a chunk for each setting
        found.append(_from_keys(chunks | {"prompt": texts[0]}))
    if not found:
        return None
    # A graph is what ran. A1111's text beside it is a summary, but has the hashes and A1111's names.
    best = next((each for each in found if 0 < len(each.prompt) <= MAX_PROMPT), replace(found[0], prompt=""))
    fields = {name: _usable(value) for each in reversed(found) for name, value in each.fields.items()}
    prompt, negative = _usable(best.prompt), _usable(best.negative_prompt)
    return replace(best, prompt=prompt, negative_prompt=negative, fields=fields)


def _usable(text: str) -> str:
    """JSON can hold half of a character, which no request can."""
    return text[:MAX_PROMPT].encode(errors="replace").decode()


def _recipes_in(text: str, depth: int = 0) -> list[Recipe]:
    try:
        stored = json.loads(text.rstrip("\0"))
    except MALFORMED:
        return list(filter(None, [parse_a1111(text)]))
    found = []
    with suppress(*MALFORMED):
        graph = Graph(stored["prompt"] if isinstance(stored.get("prompt"), dict) else stored)
        prompt, negative, settings = graph.read()
        recipe = _from_keys(settings | {"positiveprompt": prompt, "negativeprompt": negative})
        loras = [
            (_usable(stem(name)), float(scale))
            for name, scale in settings["loras"]
            if type(scale) is not list
        ]
        found.append(replace(recipe, loras=tuple(loras), has_areas=graph.has_areas))
    with suppress(*MALFORMED):
        if (recipe := _from_keys(stored.get("sui_image_params", stored))).prompt:  # SwarmUI nests them
            found.append(recipe)
        for key in ("extraMetadata", "Comment") if depth == 0 else ():  # Civitai's and NovelAI's
            found += _recipes_in(stored.get(key, ""), depth + 1)
    return found


def _from_keys(stored: dict[str, Any]) -> Recipe:
    """The settings of InvokeAI, Fooocus, SwarmUI, NovelAI, Draw Things and others: each is flat JSON."""
    values = {re.sub("[_ ]", "", key.lower()): value for key, value in stored.items()}
    if isinstance(model := values.get("model"), dict):  # InvokeAI, which counts CLIP skip from 0
        values |= {"model": model.get("name"), "clipskip": values.get("clipskip", 0) + 1}
    values = {key: str(value) for key, value in values.items() if type(value) in (str, int, float)}
    fields = {name: values[key] for name, keys in _KEYS.items() for key in reversed(keys) if key in values}
    if "Model" in fields:
        fields["Model"] = PureWindowsPath(fields["Model"]).name
    people = stored.get("v4_prompt", {}).get("caption", {}).get("char_captions")  # NovelAI
    prompt, negative = (fields.pop(name, "").strip() for name in ("Prompt", "Negative"))
    return Recipe(prompt, negative, fields, has_areas=bool(people), is_a1111=False)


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
            fields["CFG scale" if name == "CFG Scale" else name] = value
    prompt, _, negative = ("\n" + text[: line.start()].replace("\r\n", "\n")).partition(f"\n{NEGATIVE}")
    if prompt.strip() == "unknown":  # the placeholders of a ComfyUI saver node that nothing is wired to
        return None
    return Recipe(prompt.strip(), negative.strip(), fields)


def with_field(text: str, entry: str) -> str:
    """A1111's text with one more field, as its extensions add theirs. Other text is left as it is."""
    line = _fields_line(text)
    return text if line is None else f"{text[: line.end()]}, {entry}{text[line.end() :]}"


def _fields_line(text: str) -> re.Match[str] | None:
    """A prompt may have such a line too, and extensions add other lines after it."""
    return [None, *re.finditer(r"^Steps: \d[^\r\n]*", text, re.MULTILINE)][-1]
