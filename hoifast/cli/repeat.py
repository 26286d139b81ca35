"""What prompts and pictures add to a command's model options: `<lora:…>` tags, and `--from`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoifast import prompts
from hoifast.errors import InputError
from hoifast.files import absolute
from hoifast.loading.bundle import BUILT_IN
from hoifast.loading.files import read_header
from hoifast.loading.source import HUB_NAME, Lora
from hoifast.request import Request, Sampling

if TYPE_CHECKING:
    from hoifast.result import Result

ROUNDING = 0.5  # the root mean square difference, in levels, of two pictures that count as the same


def changed(stored: Request, fields: Mapping[str, Any]) -> Request:
    """The picture's request, with the options that were given."""
    changes = {name: value for name, value in fields.items() if value not in (None, {})}
    if "guidance" in changes:
        changes["guidance"] = stored.guidance.model_dump() | changes["guidance"]
    if "method" in changes and stored.rounds == 0:  # a method is asked for in order to run it
        changes.setdefault("rounds", None)
    return stored.replace(**changes)


def with_stored_model(request: Sampling, options: Mapping[str, Any], picture: str) -> dict[str, Any]:
    """`options`, and where they are silent the model of the picture that `request` repeats."""
    origin = request.repeats.origin
    stored = {"clip_skip": origin.clip_skip}
    if origin.dtype in ("fp32", "bf16") and options.get("dtype", "auto") == "auto":
        options = {**options, "dtype": origin.dtype}  # fp16 is a GPU's default, and too slow for a CPU
    if "model" not in options and origin.model and origin.engine:  # hoifast's or A1111's
        if origin.model not in BUILT_IN and not HUB_NAME.fullmatch(origin.model):
            raise InputError(f"{picture} was made with the model {origin.model}: give its path with --model")
        stored |= {"model": origin.model, "revision": origin.revision}
    return stored | dict(options)


def compared(result: Result, picture: Path) -> Result:
    """The round of `result` that shows `picture`, or a warning that none does.

    Settings hold no tensor, critic or detector of the caller's, and engines round differently.
    """
    from PIL import ImageChops, ImageStat

    from hoifast.imaging.reading import read_image

    stored = read_image(picture)

    def gap(index: int) -> float:
        image = result.rounds[index].image
        if image is None or image.size != stored.size:
            return 255
        return max(ImageStat.Stat(ImageChops.difference(image, stored)).rms)

    nearest = min([result.best_round, *range(len(result.rounds))], key=gap)
    if gap(nearest) > ROUNDING:
        note = f"The result differs from {picture.name}, by {gap(result.best_round):.1f} levels."
    elif gap(result.best_round) > ROUNDING:
        note = f"{picture.name} is round {nearest} of this run, and not its result: --keep-all writes it."
    else:
        return result
    return replace(result, warnings=(*result.warnings, note))


def with_named_loras(requests: Sequence[Sampling], given: Sequence[Lora], folder: str) -> list[Lora]:
    """`given`, and those in `folder` that the prompts' tags or the repeated picture name."""
    texts = {request.prompt for request in requests if request.prompt_syntax != "plain"}
    tags = [prompts.lora_tags(text) for text in texts] or [{}]
    typed, *others = [{name: prompts.tag_scale(text) for name, text in each.items()} for each in tags]
    if any(other != typed for other in others):
        raise InputError("the prompts have different LoRA tags, and one run merges one set: run them apart")
    if not absolute(folder).is_dir():
        raise InputError(f"there is no folder {folder}: correct --lora-dir")
    origin = requests[0].repeats.origin
    stored = {name.removesuffix(".safetensors"): scale for name, scale in origin.loras} if origin else {}
    loras = {lora.path: lora for lora in given}
    for name, scale in (typed | {name: at for name, at in stored.items() if name not in typed}).items():
        if scale == 0 or any(lora.name == name for lora in given):
            continue
        try:
            lora = _find(name, scale, folder)
            loras.setdefault(lora.path, lora)
        except InputError:
            if name not in stored:  # a picture is followed as far as it can be, and warnings name the rest
                raise
    return list(loras.values())


def loras_for(
    photo: Path, prompt: str | None, request: Request, given: Sequence[Lora], folder: str
) -> list[Lora]:
    """`with_named_loras` for a picture to refine, whose recipe may name some."""
    from hoifast.imaging.reading import read_photo
    from hoifast.imaging.recipe import read_recipe
    from hoifast.imaging.repeat import first_request

    made = first_request(image := read_photo(photo), read_recipe(image))
    request = request.replace(prompt=prompt or "").repeating(made and made.repeats.origin)
    return with_named_loras([request], given, folder)


def _find(name: str, scale: float | None, folder: str) -> Lora:
    """By its path in the folder, as in ComfyUI, or by its file's name or its alias, as in A1111.

    A name is only compared with those of the folder's files, so it cannot lead out of the folder.
    """
    if scale is None:
        raise InputError(f"the tag of the LoRA {name} should have one scale: write <lora:{name}:0.8>")
    root = absolute(folder)
    files = sorted(Path(at, each) for at, _, names in os.walk(root, followlinks=True) for each in names)
    files = [file for file in files if file.suffix.lower() == ".safetensors"]
    wanted = name.removesuffix(".safetensors").replace("\\", "/")
    found = (
        [file for file in files if file.relative_to(root).with_suffix("").as_posix() == wanted]
        or [file for file in files if file.stem.lower() == wanted.lower()]
        or [file for file in files if _alias(file) == name]
    )
    if len(found) != 1:
        count = f"{len(found)} files" if found else "no file"
        raise InputError(f"{folder} has {count} named {name}.safetensors: correct the tag, or give --lora")
    return Lora(found[0], scale, None if name == found[0].stem else name)


def _alias(file: Path) -> str | None:
    with suppress(InputError):
        return read_header(file).metadata.get("ss_output_name")
    return None
