"""The settings that each PNG carries: as A1111's `parameters` text, and as versioned JSON."""

import json
from pathlib import Path
from typing import Literal

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel, ConfigDict

from hoifast_engines.storage import whole_file

from . import __version__
from .errors import InputError
from .request import Request, SamplerName

KEY = "hoifast"
VERSION = 1

A1111_SAMPLERS: dict[SamplerName, str] = {
    "ddim": "DDIM",
    "ddpm": "DDPM",
    "euler": "Euler",
    "euler-a": "Euler a",
    "dpm++2m": "DPM++ 2M",
    "dpm++2m-karras": "DPM++ 2M Karras",
}


class Origin(BaseModel):
    """What made an image. Files go by name alone, so that a shared picture shows no one's folders."""

    model_config = ConfigDict(frozen=True)

    task: Literal["generate", "refine"] = "generate"
    model: str
    loras: tuple[tuple[str, float], ...]
    engine: str
    dtype: str
    release: str = __version__


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    request: Request
    origin: Origin
    round: int  # 0 is the draft or the input


def _parameters(settings: Settings, size: tuple[int, int]) -> str:
    request, origin = settings.request, settings.origin
    fields = {
        "Steps": request.steps,
        "Sampler": A1111_SAMPLERS[request.sampler],
        "CFG scale": request.guidance_scale,
        "Seed": request.seed,
        "Size": f"{size[0]}x{size[1]}",
        "Model": origin.model,
        "RNG": "CPU",
        "LoRAs": ", ".join(f"{name}:{scale:g}" for name, scale in origin.loras),
        "HOI method": request.method,
        "HOI preset": request.preset,
        "HOI round": settings.round,
        "Version": f"hoifast {origin.release}",
    }

    def quoted(value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if set(str(value)) & set(',:\n"') else value

    negative = [f"Negative prompt: {request.negative_prompt}"] if request.negative_prompt else []
    last = ", ".join(f"{name}: {quoted(value)}" for name, value in fields.items() if value != "")
    return "\n".join([request.prompt, *negative, last])


def check_name(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"{path} does not end in .png: hoifast writes PNG files, which hold their settings")


def write(image: Image.Image, path: Path, settings: Settings | None = None, *, replace: bool = True) -> None:
    check_name(path)
    text = PngInfo()
    if settings is not None:
        text.add_text("parameters", _parameters(settings, image.size))
        text.add_text(KEY, settings.model_dump_json())
    with whole_file(path, replace=replace) as scratch:
        image.save(scratch, "PNG", pnginfo=text)


def read_settings(path: str | Path) -> Settings:
    """`pipeline.generate(settings.request)` makes the image again."""
    with Image.open(path) as image:
        if KEY not in image.info:
            raise InputError(f"{path} holds no hoifast settings")
        stored = json.loads(image.info[KEY])
    if stored["version"] > VERSION:
        raise InputError(f"{path} has settings of version {stored['version']}: upgrade hoifast to read them")
    return Settings.model_validate(stored)
