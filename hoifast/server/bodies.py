"""What clients send: OpenAI's fields, declared here, and beside them those of hoifast's own requests."""

import math
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from starlette.datastructures import UploadFile

from hoifast.errors import InputError
from hoifast.imaging.masks import read_mask, transparent_part
from hoifast.imaging.reading import read_image, read_photo
from hoifast.presets import Guidance
from hoifast.request import MAX_BOXES, InpaintRequest, Request, TaskName, refusal
from hoifast.result import Result
from hoifast.server.errors import Refusal
from hoifast.server.reading import parse_json

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

SIZE = r"^(auto|[0-9]{1,5}x[0-9]{1,5})$"
LONGEST_SIDES = {"jpeg": 65_500, "webp": 16_383}
HINTS = {  # programs written for OpenAI send them as a matter of course
    "quality": "use `steps` or `fast`",
    "style": "describe it in the prompt",
    "moderation": "the server's safety checker stays as it is",
}


@dataclass(frozen=True)
class Decoded:
    submit: Callable[..., list[Future[Result]]]  # takes `progress` and `timeout`
    photo_pixels: int = 0


def _one_file(value: Any) -> UploadFile:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, UploadFile):
        raise ValueError("should be one uploaded file: this server opens no path and fetches no URL")
    return value


def _size(value: Any) -> Any:
    if not (isinstance(value, str) and re.fullmatch(SIZE, value)):
        raise ValueError(f"should be auto or WIDTHxHEIGHT, such as 512x768, not {value!r:.60}")
    return value


Size = Annotated[str, BeforeValidator(_size), WithJsonSchema({"type": "string", "pattern": SIZE})]
File = Annotated[
    UploadFile, BeforeValidator(_one_file), WithJsonSchema({"type": "string", "format": "binary"})
]


class Body(BaseModel):
    """Fields that are not declared go to `request_type`, which checks them."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)
    task: ClassVar[TaskName]
    event: ClassVar[str]  # how the names of its streamed events begin
    request_type: ClassVar[type[Request | InpaintRequest]] = Request

    model: str | None = Field(None, description="If given, the id in /v1/models, or `hoifast`.")
    n: int = Field(1, ge=1, le=10, description="Image k uses seed + k.")
    size: Size = Field("auto", description="WIDTHxHEIGHT. A photo keeps its own size.")
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="`url` gives a data: URL.")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100, description="The quality of JPEG and WebP.")
    stream: bool = Field(False, description="Answer with server-sent events.")
    progress: bool = Field(False, description="With `stream`, also send an event after each step.")
    explain: bool = Field(False, description="Also return a picture of what was found and guided.")
    partial_images: int = Field(0, ge=0, le=3, description="Accepted. Only final images are sent.")
    quality: str = Field("auto", description="Ignored, with a warning. Use `steps` or `fast`.")
    style: str | None = Field(None, description="Ignored, with a warning. Put it in the prompt.")
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto", "low"] = Field("auto", description="Ignored, with a warning.")
    user: str | None = Field(None, description="Ignored.")
    safety_identifier: str | None = Field(None, description="Ignored.")

    @classmethod
    def options(cls) -> list[str]:
        return [name for name in cls.request_type.model_fields if name not in ("width", "height")]

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """null means the default."""
        given = {name: value for name, value in fields.items() if value is not None}
        if unknown := [name for name in given if name not in (*cls.model_fields, *cls.options())]:
            name = unknown[0][:60]
            raise Refusal(422, "unknown_parameter", f"there is no field {name!r}: see /docs", param=name)
        if "prompt" not in given:
            raise Refusal(422, "invalid_value", "prompt is needed", param="prompt")
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            raise Refusal(
                422, "invalid_value", str(refusal(error)), param=str(error.errors()[0]["loc"][0])
            ) from None
        if body.progress and not body.stream:
            raise Refusal(
                422, "invalid_value", "progress is sent as events: set stream too", param="progress"
            )
        return body

    @classmethod
    def openapi_schema(cls, max_steps: int) -> dict[str, Any]:
        own, theirs = cls.model_json_schema(), cls.request_type.model_json_schema()["properties"]
        options = {name: theirs[name] for name in cls.options()}
        options["steps"]["maximum"] = min(options["steps"]["maximum"], max_steps)
        if "guidance" in options:
            options["guidance"] = Guidance.model_json_schema()
        return {
            "type": "object",
            "properties": {"prompt": options["prompt"]} | own["properties"] | options,
            "required": ["prompt", *own.get("required", [])],
            "additionalProperties": False,
        }

    @property
    def dimensions(self) -> tuple[int, int] | None:
        width, _, height = self.size.partition("x")
        return None if self.size == "auto" else (int(width), int(height))

    @property
    def warnings(self) -> list[str]:
        return [
            f"`{name}` has no effect here: {instead}."
            for name, instead in HINTS.items()
            if getattr(self, name) not in (None, "auto", "standard")
        ]

    def requests(self) -> list[Any]:
        first = self._request(dict(self.model_extra or {}))
        return [first, *(first.replace(seed=first.seed + k) for k in range(1, self.n))]

    def decode(self, pipeline: "Pipeline", requests: list[Any], max_pixels: int) -> Decoded:
        """With uploads it does not belong on the event loop."""
        raise NotImplementedError

    def _request(self, options: dict[str, Any]) -> Request | InpaintRequest:
        raise NotImplementedError


class Generation(Body):
    task, event = "generate", "image_generation"

    def decode(self, pipeline: "Pipeline", requests: list[Any], max_pixels: int) -> Decoded:
        return Decoded(partial(pipeline.submit_many, requests))

    def _request(self, options: dict[str, Any]) -> Request:
        width, height = self.dimensions or (None, None)
        return Request(**options, width=width, height=height)


class PhotoBody(Body):
    image: File

    def _photo(self, max_pixels: int) -> Image.Image:
        photo = read_image(self.image.file, max_pixels=max_pixels)
        if self.dimensions not in (None, photo.size):
            raise InputError(
                f"the result has the image's size, {photo.width}x{photo.height}, not {self.size}: "
                "leave size out, or resize the image"
            )
        if max(photo.size) > (longest := LONGEST_SIDES.get(self.output_format, math.inf)):
            raise InputError(f"{self.output_format} holds at most {longest:,} pixels a side: ask for png")
        return photo


class Refinement(PhotoBody):
    task, event = "refine", "image_refinement"

    n: int = Field(1, ge=1, le=1, description="Refining draws no noise, so it has one result.")

    def decode(self, pipeline: "Pipeline", requests: list[Any], max_pixels: int) -> Decoded:
        photo = self._photo(max_pixels)
        return Decoded(lambda **how: [pipeline.submit_refine(photo, *requests, **how)], math.prod(photo.size))

    def _request(self, options: dict[str, Any]) -> Request:
        if isinstance(options.get("guidance"), str):
            options["guidance"] = parse_json(options["guidance"], "guidance")
        return Request(**options).for_refining()


class Edit(PhotoBody):
    task, event, request_type = "inpaint", "image_edit", InpaintRequest

    mask: File | None = Field(None, description="Transparent repaints; white does if nothing is transparent.")
    object_mask: File | None = Field(None, description="Where the object goes. It is read as `mask` is.")
    input_fidelity: Literal["high", "low"] = Field("high", description="Unmasked pixels never change.")

    def decode(self, pipeline: "Pipeline", requests: list[Any], max_pixels: int) -> Decoded:
        photo, seeds = self._photo(max_pixels), [request.seed for request in requests]
        mask, object_mask = (
            each and read_mask(each.file, photo, name=name, strict=False, max_pixels=max_pixels)
            for name, each in (("mask", self.mask), ("object_mask", self.object_mask))
        )
        if mask is None and not (self.model_extra or {}).get("boxes"):
            mask = transparent_part(read_photo(self.image.file, max_pixels=max_pixels))
            if mask is None:
                raise InputError("nothing says where to paint: give a mask, boxes, or an image with a hole")
        submit = partial(pipeline.submit_inpaint_seeds, photo, requests[0], seeds)
        return Decoded(partial(submit, mask=mask, object_mask=object_mask), math.prod(photo.size))

    def _request(self, options: dict[str, Any]) -> InpaintRequest:
        if "boxes" in options:
            corners = _numbers(options["boxes"])
            options["boxes"] = [corners[first : first + 4] for first in range(0, len(corners), 4)]
        if "object_box" in options:
            options["object_box"] = _numbers(options["object_box"])
        return InpaintRequest(**options)


def _numbers(value: Any) -> list[str]:
    """A form flattens lists, so `1,2,3,4`, `[[1, 2, 3, 4]]` and a field for each number are alike."""
    texts = value if isinstance(value, list) else [value]
    numbers = (found[0] for text in texts for found in re.finditer(r"[^\s,\[\]()]+", str(text)))
    return list(islice(numbers, 4 * (MAX_BOXES + 1)))  # enough to be refused: this is the event loop
