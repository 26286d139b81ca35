"""The settings that each PNG carries: as A1111's `parameters` text, and as versioned JSON."""

import io
import json
import re
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel, ConfigDict, InstanceOf

from hoifast import prompts
from hoifast.errors import InputError, check_version
from hoifast.imaging.origin import Origin, stem
from hoifast.imaging.reading import COLOURS, ImageSource, name_of, read_chunks
from hoifast.imaging.recipe import with_field
from hoifast.imaging.recipe_text import Compressed, rewritten
from hoifast.request import InpaintRequest, Request, SamplerName
from hoifast_engines.storage import atomic_write

KEY = "hoifast"
VERSION = 4
_OWN = re.compile(rf"{KEY}(-\d+)?")  # the last step, and earlier ones from `hoifast-0` on
COMPRESSION = 3  # photos take a third of the time of zlib's usual 6, and are under a tenth larger

A1111_SAMPLERS: dict[SamplerName, str] = {
    "ddim": "DDIM",
    "ddpm": "DDPM",
    "euler": "Euler",
    "euler-a": "Euler a",
    "dpm++2m": "DPM++ 2M",
    "dpm++2m-karras": "DPM++ 2M Karras",
    "euler-trailing": "Euler SGM Uniform",
    "euler-a-trailing": "Euler a SGM Uniform",
    "lcm": "LCM",
    "pipeline": "diffusers",
}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    request: InstanceOf[Request] | InstanceOf[InpaintRequest]
    origin: Origin
    round: int  # 0 is the draft or the input
    outcome: str | None = None  # of the repair, as `Result.outcome`
    choices: tuple[int, ...] = ()  # a person's, for each region: 0 is the original, and k is candidate k


def _parameters(settings: Settings, size: tuple[int, int]) -> str:
    request, origin = settings.request, settings.origin
    method: dict[str, object]
    if isinstance(request, Request):
        method = {"HOI method": request.method, "HOI preset": request.preset, "HOI round": settings.round}
        if origin.task == "refine" and request.method == "resample":  # only candidates were sampled
            method |= {
                "Steps": request.resample_steps,
                "Sampler": A1111_SAMPLERS[request.candidate_sampler],
                "CFG scale": request.resample_guidance_scale,
                "Denoising strength": request.strength,
            }
    else:
        method = {"HOI object": request.object or "", "HOI adapter": origin.adapter or ""}
    said = f"{request.prompt} {request.negative_prompt}".lower()
    fields = {
        "Steps": request.steps,
        "Sampler": A1111_SAMPLERS[request.sampler],
        "CFG scale": request.guidance_scale,
        "Seed": request.seed,
        "Size": f"{size[0]}x{size[1]}",
        "Model hash": origin.model_hash,
        "Model": origin.model,
        "VAE hash": origin.vae_hash,
        "VAE": origin.vae,
        "Clip skip": origin.clip_skip,
        "RNG": "CPU",
        "LoRAs": ", ".join(f"{name}:{scale:g}" for name, scale in origin.loras),
        "Lora hashes": ", ".join(
            f"{stem(name)}: {digest}"
            for (name, _), digest in zip(origin.loras, origin.lora_hashes, strict=False)
        ),
        "TI hashes": ", ".join(
            f"{word}: {digest}" for word, digest in origin.embeddings if word.lower() in said
        ),
        **method,
        "Version": f"hoifast {origin.release}",
    }

    prompt, negative = request.prompt, request.negative_prompt
    if request.prompt_syntax == "plain":
        prompt, negative = prompts.escaped(prompt), prompts.escaped(negative)
    prompt = prompts.with_lora_tags(prompt, [(stem(name), scale) for name, scale in origin.loras])
    last = ", ".join(f"{name}: {_quoted(value)}" for name, value in fields.items() if value not in ("", None))
    return "\n".join([prompt, *([f"Negative prompt: {negative}"] if negative else []), last])


def _quoted(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if set(str(value)) & set(',:\n"') else value


def _chunks(image: Image.Image, settings: Settings) -> dict[str, str]:
    """An edited picture keeps the recipe that made it, and the edit's settings are added to that."""
    chunks, parameters = read_chunks(image), _parameters(settings, image.size)
    earlier = {f"{KEY}-{index}": text for index, text in enumerate(_history(chunks))}
    if not chunks:
        chunks["parameters"] = parameters
    elif "parameters" in chunks:
        name = f"HOI {settings.origin.task}" + (f" {len(earlier)}" if earlier else "")
        text = chunks["parameters"]
        chunks["parameters"] = rewritten(text, with_field(text, f"{name}: {json.dumps(parameters)}"))
    others = {name: text for name, text in chunks.items() if not _OWN.fullmatch(name)}
    return others | earlier | {KEY: settings.model_dump_json()}


def check_name(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"{path} does not end in .png: hoifast writes PNG files, which hold their settings")


def encode(image: Image.Image, settings: Settings | None = None) -> bytes:
    return _encoded(image, _chunks(image, settings) if settings else {})


def revised(image: Image.Image, **changes: Any) -> bytes:
    """The file of a result that `read_photo` read, with `job_hash` or fields of its last settings changed."""
    settings = read_settings(image)
    if "job_hash" in changes:
        changes["origin"] = settings.origin.model_copy(update={"job_hash": changes.pop("job_hash")})
    settings = settings.model_copy(update={"version": VERSION, **changes})
    return _encoded(image, read_chunks(image) | {KEY: settings.model_dump_json()})


def _encoded(image: Image.Image, chunks: dict[str, str]) -> bytes:
    info = PngInfo()
    for kind, data in image.info.get(COLOURS, {}).items():
        info.add(kind, data)
    for name, text in chunks.items():
        if isinstance(text, Compressed):
            info.add(text.kind, name.encode("latin-1") + b"\0" + text.payload)
        else:
            info.add_text(name, text[:])  # as a plain string, whichever kind of chunk it came in
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=info, compress_level=COMPRESSION)
    return buffer.getvalue()


def write(image: Image.Image, path: Path, settings: Settings | None = None, *, replace: bool = True) -> None:
    check_name(path)
    with atomic_write(path, replace=replace) as scratch:
        scratch.write_bytes(encode(image, settings))


def read_settings(source: ImageSource) -> Settings:
    """Those of its last step. For a generated image, `pipeline.generate(settings.request)` makes it again."""
    chunks, name = read_chunks(source), name_of(source)
    if KEY not in chunks:
        raise InputError(f"{name} holds no hoifast settings")
    return _parsed(chunks[KEY], name)


def read_history(source: ImageSource) -> list[Settings]:
    """The settings of each step by which hoifast generated or edited a picture, the oldest first."""
    return [_parsed(text, name_of(source)) for text in _history(read_chunks(source))]


def _history(chunks: dict[str, str]) -> list[str]:
    names = sorted(filter(_OWN.fullmatch, chunks), key=lambda name: (name == KEY, len(name), name))
    return [chunks[name] for name in names]


def _parsed(text: str, name: str) -> Settings:
    damaged = f"the hoifast settings in {name} are damaged: use a copy that no other program has changed"
    try:
        stored = json.loads(text)
        version = stored["version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(damaged) from None
    check_version(version, VERSION, name)
    try:
        kind = InpaintRequest if stored["origin"]["task"] == "inpaint" else Request
        origin = Origin.model_validate(stored["origin"])
        request = kind.from_stored(stored["request"])
        settings = Settings.model_validate(stored | {"request": request, "origin": origin})
    except (ValueError, LookupError, TypeError):
        raise InputError(damaged) from None
    notes = []
    if settings.version < 4 and isinstance(request, Request) and request.resolved().resamples:
        notes.append(f"hoifast {origin.release} resampled by other rules, so the repair may differ.")
    if settings.choices:
        notes.append("A person chose among the picture's candidates, which is not repeated.")
    return settings.model_copy(update={"request": request.repeating(origin, notes)})
