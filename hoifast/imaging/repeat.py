"""The request that makes a picture again, from the settings that hoifast or another program stored in it."""

from contextlib import suppress
from typing import Any

from PIL import Image

from hoifast import prompts
from hoifast.errors import InputError
from hoifast.imaging import png
from hoifast.imaging.reading import ImageSource, name_of, read_photo
from hoifast.imaging.recipe import Recipe, read_recipe
from hoifast.request import MAX_PROMPT, PromptSyntax, Request

_NUMBERS = {"Steps": "steps", "CFG scale": "guidance_scale", "Seed": "seed"}
_MODELS = ("Model", "Model hash", "VAE", "VAE hash", "Clip skip", "Lora hashes", "TI hashes")
_WITHOUT_EFFECT = ("Version", "Hashes", "User", "Created Date", "Civitai resources", "Civitai metadata")


def read_request(source: ImageSource) -> Request:
    """What first generated the picture. Its result's warnings list what could not be repeated."""
    photo, name = read_photo(source), name_of(source)
    edits = [each.origin.task for each in png.read_history(source) if each.origin.task != "generate"]
    request = first_request(photo, read_recipe(photo))
    if request is None and edits:
        raise InputError(f"{name} is an edit of a picture that has no recipe: give that one to {edits[0]}")
    if request is None:
        raise InputError(f"{name} does not say how it was generated: give a picture as its program saved it")
    notes = [f"The picture was edited afterwards ({', '.join(edits)}), which is not repeated."] * bool(edits)
    return request.repeating(request.repeats.origin, [*notes, *request.repeats.notes])


def first_request(photo: Image.Image, recipe: Recipe | None) -> Request | None:
    """None for a photo that nothing generated. The request's `repeats` has its origin."""
    with suppress(InputError, IndexError):
        first = png.read_history(photo)[0]
        if isinstance(first.request, Request) and first.origin.task == "generate":
            request, notes = first.request, list(first.request.repeats.notes)
            if request.lora_set and not first.origin.loras:  # a server does not name its files
                notes.append(
                    f"The picture was made with the LoRA set {request.lora_set}, which is not repeated."
                )
            return request.replace(lora_set=None).repeating(first.origin, notes)
    if recipe is None or recipe.fields.get("Version", "").startswith("hoifast"):
        return None
    request, notes = _foreign_request(recipe)
    return request.repeating(recipe.origin, notes)


def last_prompts(photo: Image.Image, syntax: PromptSyntax) -> tuple[str, str] | None:
    """The prompts of hoifast's last step. Plain ones keep their meaning when they are read in `syntax`."""
    with suppress(InputError):
        if (last := png.read_settings(photo).request).prompt:
            written = prompts.escaped if last.prompt_syntax == "plain" != syntax else str
            return written(last.prompt)[:MAX_PROMPT], written(last.negative_prompt)[:MAX_PROMPT]
    return None


def _foreign_request(recipe: Recipe) -> tuple[Request, list[str]]:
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
    if not recipe.is_a1111:
        notes = ["Another program sampled the picture in its own way, so this one will differ."]
    elif fields.pop("RNG", "GPU") != "CPU":
        notes = ["A1111 drew its noise on the GPU, so the same seed gives another composition here."]
    if fields:
        notes.append(f"These settings are not repeated: {', '.join(map(': '.join, fields.items())):.2000}.")
    if recipe.has_areas:
        notes.append("The picture's prompts for single people or areas are not repeated.")
    return request, notes
