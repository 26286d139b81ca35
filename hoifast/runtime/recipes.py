"""Repairs a picture with the prompts and settings that made it, where the caller gives none."""

import copy
from contextlib import suppress

from PIL import Image

from hoifast import prompts
from hoifast.errors import InputError, Message, Option
from hoifast.imaging.origin import Origin
from hoifast.imaging.png import read_history
from hoifast.imaging.reading import photo_notes, read_chunks
from hoifast.imaging.recipe import Recipe, read_recipe
from hoifast.imaging.repeat import first_request, last_prompts
from hoifast.request import DISTILLED, Request
from hoifast.runtime.models import LoadedModel
from hoifast.sampling.model import FEW_STEPS, Model

REGIONAL_EXTENSIONS = "RP Active", "forge_couple"  # the fields of Regional Prompter and Forge Couple
LEAST_USUAL_SCALE = 2  # a lower guidance scale suits only distilled models


def following_recipe(
    loaded: LoadedModel, photo: Image.Image, request: Request, has_prompt: bool
) -> tuple[LoadedModel, Request, bool]:
    """The model, the request with notes in its `repeats`, and whether it now has a prompt."""
    recipe, notes = read_recipe(photo), [*request.repeats.notes, *photo_notes(photo)]
    if not has_prompt:
        stored = recipe or Recipe("")
        if "True" in map(stored.fields.get, REGIONAL_EXTENSIONS):  # one text holds every person's prompt
            stored = Recipe("", stored.negative_prompt, has_areas=True)
        edited = last_prompts(photo, loaded.model.completed(request).prompt_syntax)
        prompt, negative = edited or (stored.prompt, stored.negative_prompt)
        request = request.replace(prompt=prompt, negative_prompt=request.negative_prompt or negative)
        has_prompt = bool(prompt)
        if stored.has_areas and prompt == stored.prompt:
            notes.append(
                "The picture's prompts for single people or areas were left out: give the one you want."
            )
        elif not prompt and (recipe or read_chunks(photo).keys() & {"parameters", "prompt", "workflow"}):
            notes.append("The picture has a recipe, but its prompt could not be read: give one.")
    if made := first_request(photo, recipe):
        origin = made.repeats.origin
        loaded = _with_clip_skip(loaded, origin.clip_skip)
        # A server's picture names no LoRA, so only its set tells whether it had the same ones.
        lora_set = read_history(photo)[0].request.lora_set if origin.is_own and not origin.loras else None
        if lacks_set := lora_set not in (None, request.lora_set):
            notes.append(
                f"The picture was made with the LoRA set {lora_set}, which this repair does not use."
            )
        has_weights = origin.has_model_of(loaded.origin) and not origin.loras_missing_from(loaded.origin)
        request = _with_sampling(request, made, loaded, is_same_model=has_weights and not lacks_set)
        notes += _differences(origin, loaded.origin, request.prompt)
    return loaded, request.repeating(request.repeats.origin, notes), has_prompt


def _with_clip_skip(loaded: LoadedModel, clip_skip: int | None) -> LoadedModel:
    if clip_skip and clip_skip > 1 and loaded.origin.clip_skip is None and isinstance(loaded.model, Model):
        with suppress(InputError):  # too few layers
            model = copy.copy(loaded.model)
            model.text = model.text.with_clip_skip(clip_skip)
            return loaded.variant(model, clip_skip=clip_skip)
    return loaded


def _with_sampling(request: Request, made: Request, loaded: LoadedModel, *, is_same_model: bool) -> Request:
    """A distilled model's scale would ruin an ordinary model's repaint, and the other way round."""
    origin, scale = made.repeats.origin, made.guidance_scale
    if is_same_model and origin.model:
        is_distilled = made.sampler in DISTILLED and (made.steps or 0) in range(1, FEW_STEPS + 1)
        if is_distilled and request.sampler is None and isinstance(loaded.model, Model):
            request = request.with_defaults(sampler=made.sampler, steps=made.steps, resample_steps=made.steps)
    elif min(scale or 0, loaded.model.completed(request).guidance_scale) < LEAST_USUAL_SCALE:
        return request
    if request.guidance_scale is not None:
        return request
    for_candidates = made.resample_guidance_scale if origin.is_own else scale
    return request.with_defaults(guidance_scale=scale, resample_guidance_scale=for_candidates)


def _differences(made: Origin, now: Origin, prompt: str) -> list[str]:
    """They name none of the loaded files, which a server keeps to itself."""
    notes: list[str] = []
    if not made.has_model_of(now):
        notes.append(
            f"The picture was made with another model, {made.model:.200}, so a repaint may not match."
        )
    if made.clip_skip not in (None, 1) and now.clip_skip is None:
        notes.append(
            f"The picture was made with a CLIP skip of {made.clip_skip}, which this model cannot take."
        )
    tagged = prompts.lora_tags(prompt)  # the text encoder reports these
    if missing := [name for name, _ in made.loras_missing_from(now) if name not in tagged]:
        said = f"The picture was made with the LoRA {', '.join(missing):.500}, which is not among "
        notes.append(Message(said, Option("loras"), "."))
    return notes
