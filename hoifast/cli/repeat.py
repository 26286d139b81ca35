"""What prompts and pictures add to a command's model options: `<lora:…>` tags, and `--from`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hoifast import prompts
from hoifast.errors import InputError
from hoifast.files import absolute
from hoifast.loading.bundle import BUILT_IN
from hoifast.loading.source import HUB_NAME, Lora
from hoifast.request import Request, Sampling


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
    if origin is None:
        return dict(options)
    stored = {"clip_skip": origin.clip_skip}
    if "model" not in options:
        if origin.model not in BUILT_IN and not HUB_NAME.fullmatch(origin.model):
            raise InputError(f"{picture} was made with the model {origin.model}: give its path with --model")
        stored |= {"model": origin.model, "revision": origin.revision}
    return stored | dict(options)


def with_named_loras(requests: Sequence[Sampling], given: Sequence[Lora], folder: str) -> list[Lora]:
    """`given`, and those in `folder` that the prompts' tags or the repeated picture name."""
    if not absolute(folder).is_dir():
        raise InputError(f"there is no folder {folder}: correct --lora-dir")
    texts = {request.prompt for request in requests if request.prompt_syntax != "plain"}
    tags = [prompts.lora_tags(text) for text in texts] or [{}]
    wanted, *others = [{name: prompts.tag_scale(text) for name, text in each.items()} for each in tags]
    if any(other != wanted for other in others):
        raise InputError("the prompts have different LoRA tags, and one run merges one set: run them apart")
    if origin := requests[0].repeats.origin:
        wanted = {name.removesuffix(".safetensors"): scale for name, scale in origin.loras} | wanted

    loras, files = list(given), sorted(absolute(folder).rglob("*.safetensors"))
    for name, scale in wanted.items():
        if scale == 0 or any(lora.name == name for lora in given):
            continue
        try:
            loras.append(_find(name, scale, files, folder))
        except InputError:
            if origin is None:  # a picture is repeated as far as it can be, and its warnings name the rest
                raise
    return loras


def _find(name: str, scale: float | None, files: Sequence[Path], folder: str) -> Lora:
    """A name is only compared with those of the folder's files, so it cannot lead out of the folder."""
    found = [file for file in files if file.stem == name]
    if scale is None:
        raise InputError(f"the tag of the LoRA {name} should have one scale: write <lora:{name}:0.8>")
    if len(found) != 1:
        count = f"{len(found)} files" if found else "no file"
        raise InputError(f"{folder} has {count} named {name}.safetensors: correct the tag, or give --lora")
    return Lora(found[0], scale)
