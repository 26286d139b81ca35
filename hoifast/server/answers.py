"""What clients get: OpenAI's objects, with what hoifast knows of each image as further keys."""

import base64
import io
from dataclasses import replace
from typing import Any, Literal

from PIL import Image
from pydantic import BaseModel, Field

from hoifast.imaging import png
from hoifast.request import TaskName
from hoifast.result import Result
from hoifast.server.bodies import Body
from hoifast.server.errors import for_clients
from hoifast.server.limits import Limits


class Picture(BaseModel):
    """One image. It has neither `b64_json` nor `url` if the safety checker flagged it."""

    b64_json: str | None = None
    url: str | None = None
    explanation: str | None = Field(None, description="With `explain`: a PNG in base64.")
    index: int
    model: str = Field(description="The checkpoint that made it. Edits have their own.")
    size: str | None = None
    # These come from `Result.to_json`. Its other keys, such as `model_path`, stay on the server.
    seed: int
    flagged: bool
    engine: str
    warnings: list[str]
    timings: dict[str, float]
    best_round: int | None = None
    rounds: list[dict[str, Any]] | None = None
    object: str | None = None
    placement: str | None = None
    crop: tuple[int, int, int, int] | None = None


class Rendering(BaseModel):
    output_format: str
    background: Literal["opaque"] = "opaque"


class Images(Rendering):
    created: int
    model: str
    size: str
    data: list[Picture]


class Completed(Picture, Rendering):
    type: str
    created_at: int
    quality: Literal["auto"] = "auto"


class Step(BaseModel):
    type: str
    index: int
    stage: str
    step: int
    steps: int


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "hoifast"
    tasks: list[TaskName]
    native_size: int
    has_adapter: bool
    engine: str
    limits: Limits


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


def picture(result: Result, index: int, body: Body) -> Picture:
    """Encodes, so it does not belong on the event loop."""
    result = replace(result, warnings=tuple(map(for_clients, result.warnings)))  # `explain` draws them too
    told = Picture(index=index, model=result.origin.model, **result.to_json())
    told.warnings += body.warnings
    if result.image is None:
        return told
    told.size = "{}x{}".format(*result.image.size)
    encoded = _base64(result.to_png() if body.output_format == "png" else _lossy(result.image, body))
    if body.response_format == "url" and not body.stream:  # OpenAI's events have no `url`
        told.url = f"data:image/{body.output_format};base64,{encoded}"
    else:
        told.b64_json = encoded
    if body.explain:
        told.explanation = _base64(png.encode(result.explain()))
    return told


def _lossy(image: Image.Image, body: Body) -> bytes:
    file, profile = io.BytesIO(), image.info.get("icc_profile")
    image.save(file, body.output_format, quality=body.output_compression, icc_profile=profile)
    return file.getvalue()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
