"""The settings that each PNG carries: as A1111's `parameters` text, and as versioned JSON."""

import io
import json
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel, ConfigDict, InstanceOf

from hoifast import prompts
from hoifast.errors import InputError, check_version
from hoifast.imaging.origin import Origin, stem
from hoifast.imaging.reading import ImageSource, decode, name_of, recipe_chunks
from hoifast.imaging.recipe import with_field
from hoifast.request import InpaintRequest, Request, SamplerName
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
    chunks, parameters = recipe_chunks(image), _parameters(settings, image.size)
    earlier = {f"{KEY}-{index}": text for index, text in enumerate(_history(chunks))}
    if not chunks:
        chunks["parameters"] = parameters
    elif "parameters" in chunks:
        name = f"HOI {settings.origin.task}" + (f" {len(earlier)}" if earlier else "")
        chunks["parameters"] = with_field(chunks["parameters"], f"{name}: {_quoted(parameters)}")
    others = {name: text for name, text in chunks.items() if not name.startswith(KEY)}
    return others | earlier | {KEY: settings.model_dump_json()}


def check_name(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"{path} does not end in .png: hoifast writes PNG files, which hold their settings")


def encode(image: Image.Image, settings: Settings | None = None) -> bytes:
    text = PngInfo()
    for name, value in _chunks(image, settings).items() if settings else ():
        text.add_text(name, value)
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text, compress_level=COMPRESSION)
    return buffer.getvalue()


def write(image: Image.Image, path: Path, settings: Settings | None = None, *, replace: bool = True) -> None:
    check_name(path)
    with atomic_write(path, replace=replace) as scratch:
        scratch.write_bytes(encode(image, settings))


def read_settings(source: ImageSource) -> Settings:
    """Those of its last step. For a generated image, `pipeline.generate(settings.request)` makes it again."""
    chunks, name = recipe_chunks(decode(source)), name_of(source)
    if KEY not in chunks:
        raise InputError(f"{name} holds no hoifast settings")
    return _parsed(chunks[KEY], name)


def read_history(source: ImageSource) -> list[Settings]:
    """The settings of each step by which hoifast generated or edited a picture, the oldest first."""
    return [_parsed(text, name_of(source)) for text in _history(recipe_chunks(decode(source)))]


def _history(chunks: dict[str, str]) -> list[str]:
    """The last step is the chunk `hoifast`, and earlier ones are `hoifast-0`, `hoifast-1` and so on."""
    earlier = sorted(
        (name for name in chunks if name.startswith(f"{KEY}-")), key=lambda name: (len(name), name)
    )
    return [chunks[name] for name in (*earlier, KEY) if name in chunks]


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
        request = kind(**{"prompt_syntax": "plain"} | stored["request"])  # the only one before version 3
        return Settings.model_validate(stored | {"request": request.repeating(origin), "origin": origin})
    except (ValueError, LookupError, TypeError):
        raise InputError(damaged) from None
