"""The settings that each PNG carries: as A1111's `parameters` text, and as versioned JSON."""

import io
import json
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel, ConfigDict, InstanceOf

from hoifast import __version__
from hoifast.errors import InputError, check_version
from hoifast.request import InpaintRequest, Request, SamplerName, TaskName
from hoifast_engines.storage import atomic_write

KEY = "hoifast"
VERSION = 3
COMPRESSION = 3  # photos take a third of the time of zlib's usual 6, and are under a tenth larger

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

    task: TaskName = "generate"
    model: str
    loras: tuple[tuple[str, float], ...]
    adapter: str | None = None
    adapter_lora: float | None = None
    engine: str
    dtype: str
    release: str = __version__


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    request: InstanceOf[Request] | InstanceOf[InpaintRequest]
    origin: Origin
    round: int  # 0 is the draft or the input


def _parameters(settings: Settings, size: tuple[int, int]) -> str:
    request, origin = settings.request, settings.origin
    method: dict[str, object]
    if isinstance(request, Request):
        method = {"HOI method": request.method, "HOI preset": request.preset, "HOI round": settings.round}
    else:
        method = {"HOI object": request.object or "", "HOI adapter": origin.adapter or ""}
    fields = {
        "Steps": request.steps,
        "Sampler": A1111_SAMPLERS[request.sampler],
        "CFG scale": request.guidance_scale,
        "Seed": request.seed,
        "Size": f"{size[0]}x{size[1]}",
        "Model": origin.model,
        "RNG": "CPU",
        "LoRAs": ", ".join(f"{name}:{scale:g}" for name, scale in origin.loras),
        **method,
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


def encode(image: Image.Image, settings: Settings | None = None) -> bytes:
    text = PngInfo()
    if settings is not None:
        text.add_text("parameters", _parameters(settings, image.size))
        text.add_text(KEY, settings.model_dump_json())
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text, compress_level=COMPRESSION)
    return buffer.getvalue()


def write(image: Image.Image, path: Path, settings: Settings | None = None, *, replace: bool = True) -> None:
    check_name(path)
    with atomic_write(path, replace=replace) as scratch:
        scratch.write_bytes(encode(image, settings))


def read_settings(path: str | Path) -> Settings:
    """`pipeline.generate(settings.request)` makes the image again."""
    with Image.open(path) as image:
        if KEY not in image.info:
            raise InputError(f"{path} holds no hoifast settings")
        stored = json.loads(image.info[KEY])
    check_version(stored["version"], VERSION, str(path))
    kind = InpaintRequest if stored["origin"]["task"] == "inpaint" else Request
    return Settings.model_validate(stored | {"request": kind(**stored["request"])})
