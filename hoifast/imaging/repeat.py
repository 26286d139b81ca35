"""The request that makes a picture again, from the settings that hoifast or A1111 stored in it."""

from contextlib import suppress
from typing import Any

from hoifast import prompts
from hoifast.errors import InputError
from hoifast.imaging import png
from hoifast.imaging.origin import Origin
from hoifast.imaging.reading import ImageSource, decode, name_of
from hoifast.imaging.recipe import Recipe, read_recipe
from hoifast.request import Request

_NUMBERS = {"Steps": "steps", "CFG scale": "guidance_scale", "Seed": "seed"}
_MODELS = ("Model", "Model hash", "VAE", "VAE hash", "Clip skip", "Lora hashes", "TI hashes")
_WITHOUT_EFFECT = ("Version", "Hashes", "User", "Created Date", "Civitai resources", "Civitai metadata")


def read_request(source: ImageSource) -> Request:
    """What first generated the picture. Its result's warnings list what could not be repeated."""
    image, name = decode(source), name_of(source)
    history, recipe = png.read_history(source), read_recipe(image)
    edits = [each.origin.task for each in history if each.origin.task != "generate"]
    notes = (
        [f"The picture was edited afterwards ({', '.join(edits)}), which is not repeated."] if edits else []
    )
    if history and history[0].origin.task == "generate":
        request = history[0].request
        assert isinstance(request, Request)
        return request.repeating(history[0].origin, [*request.repeats.notes, *notes])
    if recipe is None or recipe.fields.get("Version", "").startswith("hoifast"):
        raise InputError(
            f"{name} does not say how it was generated: give a picture as hoifast or A1111 saved it"
        )
    if not recipe.fields:
        notes.append("Only the prompts are taken from a ComfyUI workflow.")
        return Request(recipe.prompt, negative_prompt=recipe.negative_prompt, rounds=0).repeating(None, notes)
    request, left = _a1111_request(recipe)
    return request.repeating(_a1111_origin(recipe), [*notes, *left])


def _a1111_request(recipe: Recipe) -> tuple[Request, list[str]]:
    """With no rounds, so that nothing is repaired unasked, and the notes on what hoifast does otherwise."""
    fields = {
        name: value
        for name, value in recipe.fields.items()
        if name not in (*_MODELS, *_WITHOUT_EFFECT) and not name.startswith("HOI ")
    }
    wanted: dict[str, dict[str, Any]] = {name: {own: fields.get(name)} for name, own in _NUMBERS.items()}
    wanted["Size"] = dict(zip(("width", "height"), fields.get("Size", "").split("x"), strict=False))
    samplers = {label: own for own, label in png.A1111_SAMPLERS.items()}
    sampler, schedule = fields.get("Sampler", ""), fields.get("Schedule type")
    if (sampler, schedule) == ("DPM++ 2M", "Automatic"):
        schedule = "Karras"
    if f"{sampler} {schedule}" in samplers:
        sampler, schedule = f"{sampler} {schedule}", "Automatic"
    if schedule in ("Automatic", "Uniform"):
        del fields["Schedule type"]
    wanted["Sampler"] = {"sampler": samplers.get(sampler, "unknown")}

    request = Request(recipe.prompt, negative_prompt=recipe.negative_prompt, rounds=0)
    for name in wanted.keys() & fields.keys():
        with suppress(InputError):  # a value that hoifast does not take stays in `fields`, and is listed
            request = request.replace(**wanted[name])
            del fields[name]
    notes = ["A1111 spaces its steps a little differently, so details will differ."]
    if fields.pop("RNG", "GPU") != "CPU":
        notes = ["A1111 drew its noise on the GPU, so the same seed gives another composition here."]
    if fields:
        notes.append(f"These settings are not repeated: {', '.join(map(': '.join, fields.items()))}.")
    return request, notes


def _a1111_origin(recipe: Recipe) -> Origin:
    fields, tags = recipe.fields, prompts.lora_tags(recipe.prompt)

    def listed(name: str) -> dict[str, str]:
        entries = (entry.rpartition(":") for entry in fields.get(name, "").split(",") if ":" in entry)
        return {key.strip(): value.strip() for key, _, value in entries}

    scales = {name: scale for name, text in tags.items() if (scale := prompts.tag_scale(text)) is not None}
    skip = fields.get("Clip skip", "")
    return Origin(
        model=fields.get("Model", "of unknown name"),
        model_hash=fields.get("Model hash"),
        loras=tuple(scales.items()),
        lora_hashes=tuple(map(listed("Lora hashes").get, scales)),
        vae=fields.get("VAE"),
        vae_hash=fields.get("VAE hash"),
        clip_skip=int(skip) if skip.isdecimal() else None,
        embeddings=tuple(listed("TI hashes").items()),
        engine="A1111",
        dtype="",
    )
