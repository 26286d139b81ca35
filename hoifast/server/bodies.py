"""What clients send: OpenAI's fields, declared here, and beside them those of hoifast's own requests."""

import math
import re
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from starlette.datastructures import UploadFile

from hoifast.errors import InputError, Option
from hoifast.imaging.masks import read_mask, transparent_part
from hoifast.imaging.reading import flatten, read_photo
from hoifast.request import MAX_BOXES, InpaintRequest, Request, TaskName, refusal
from hoifast.result import Result
from hoifast.server.errors import Refusal
from hoifast.server.reading import parse_json
from hoifast.server.uploads import Uploads

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

SIZE = r"^(auto|[0-9]{1,5}x[0-9]{1,5})$"
# Chat clients send one of these with every request, whatever the model's size or the photo's.
OPENAI_SIZES = ("256x256", "512x512", "1024x1024", "1536x1024", "1024x1536", "1792x1024", "1024x1792")
Futures = list[Future[Result]]
LONGEST_SIDES = {"jpeg": 65_500, "webp": 16_383}
HINTS = {  # programs written for OpenAI send them as a matter of course
    "quality": "use `steps` or `fast`",
    "style": "describe it in the prompt",
    "moderation": "the server's safety checker stays as it is",
}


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
    left_out: ClassVar[tuple[str, ...]] = ("width", "height")  # of the fields of `request_type`
    needs_prompt: ClassVar[bool] = True

    model: str | None = Field(
        None,
        description="An id in /v1/models: the checkpoint, or a LoRA set. `hoifast` and the names of OpenAI's "
        "image models mean the checkpoint.",
    )
    n: int = Field(1, ge=1, le=10, description="How many images to make. Image k uses `seed` + k.")
    size: Size = Field(
        "auto",
        description="WIDTHxHEIGHT in multiples of 8, or `auto` for the model's size. One of OpenAI's "
        "sizes is sampled near the model's own and then resized, unless the server was started with it.",
    )
    timeout: float | None = Field(
        None,
        gt=0,
        description="Seconds for the images, waiting included. The server's own limit still holds.",
    )
    response_format: Literal["b64_json", "url"] = Field(
        "b64_json", description="`url` gives a data: URL, because the server stores no image."
    )
    output_format: Literal["png", "jpeg", "webp"] = Field(
        "png", description="Only a PNG carries the settings that made it."
    )
    output_compression: int = Field(100, ge=0, le=100, description="The quality of JPEG and WebP.")
    stream: bool = Field(False, description="Answer with server-sent events.")
    progress: bool = Field(False, description="With `stream`, also send an event after each step.")
    explain: bool = Field(False, description="Also return a picture of what was found and done.")
    partial_images: int = Field(0, ge=0, le=3, description="Accepted. Only final images are sent.")
    quality: str = Field("auto", description="Ignored, with a warning. Use `steps` or `fast`.")
    style: str | None = Field(None, description="Ignored, with a warning. Put it in the prompt.")
    background: Literal["auto", "opaque"] = Field(
        "auto", description="`auto` keeps a photo's transparency, and `opaque` puts white behind it."
    )
    moderation: Literal["auto", "low"] = Field("auto", description="Ignored, with a warning.")
    user: str | None = Field(None, description="Ignored.")
    safety_identifier: str | None = Field(None, description="Ignored.")

    @classmethod
    def options(cls) -> list[str]:
        return [name for name in cls.request_type.model_fields if name not in cls.left_out]

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """null means the default."""
        given = {name: value for name, value in fields.items() if value is not None}
        if unknown := [name for name in given if name not in (*cls.model_fields, *cls.options())]:
            name = unknown[0][:60]
            raise Refusal("unknown_parameter", f"there is no field {name!r}: see /docs", param=name)
        if cls.needs_prompt and "prompt" not in given:
            raise InputError(Option("prompt"), " is needed")
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            raise refusal(error) from None
        if body.progress and not body.stream:
            raise InputError(Option("progress"), " is sent as events: set ", Option("stream"), " too")
        return body

    @classmethod
    def request(cls, options: dict[str, Any]) -> Request | InpaintRequest:
        """From its fields, as they were sent."""
        return cls.request_type(**options)

    @property
    def sent(self) -> dict[str, Any]:
        """The fields for the request."""
        return dict(self.model_extra or {})

    @property
    def dimensions(self) -> tuple[int, int] | None:
        width, _, height = self.size.partition("x")
        return None if self.size == "auto" else (int(width), int(height))

    def warnings(self, image_size: tuple[int, int]) -> list[str]:
        ignored = {
            name: why for name, why in HINTS.items() if getattr(self, name) not in (None, "auto", "standard")
        }
        if self.dimensions not in (None, image_size):
            ignored["size"] = "a photo keeps its own size"
        return [f"`{name}` has no effect here: {why}." for name, why in ignored.items()]

    def submit(self, pipeline: "Pipeline", requests: list[Any], uploads: Any, **how: Any) -> Futures:
        """`how` is `progress` and `timeout`."""
        return pipeline.submit_many(requests, **how)


class GenerationBody(Body):
    task, event, left_out = "generate", "image_generation", ("width", "height", "boxes", "mask_area")

    draft: bool = Field(False, description="Also return the picture as it was before any repair.")


class PhotoBody(Body):
    """Its methods that take or give `Uploads` work on pixels, so they do not belong on the event loop."""

    image: File = Field(description="The photo, as one file.")
    size: Size = Field(
        "auto",
        description="The result has the photo's size. One of OpenAI's sizes is ignored with a warning, "
        "and any other is refused.",
    )

    @classmethod
    def request(cls, options: dict[str, Any]) -> Request | InpaintRequest:
        """A form holds only text."""
        if isinstance(options.get("guidance"), str):
            options["guidance"] = parse_json(options["guidance"], "guidance")
        if "boxes" in options:
            corners = _numbers(options["boxes"])
            options["boxes"] = [corners[first : first + 4] for first in range(0, len(corners), 4)]
        if "object_box" in options:
            options["object_box"] = _numbers(options["object_box"])
        return super().request(options)

    def read(self, request: Any, max_pixels: int) -> Uploads:
        photo = read_photo(self.image.file, max_pixels=max_pixels)
        if self.dimensions not in (None, photo.size) and self.size not in OPENAI_SIZES:
            raise InputError(
                f"the result has the image's size, {photo.width}x{photo.height}, not {self.size}: "
                "leave size out, or resize the image",
                field="size",
            )
        if max(photo.size) > (longest := LONGEST_SIDES.get(self.output_format, math.inf)):
            message = f"{self.output_format} holds at most {longest:,} pixels a side: ask for png"
            raise InputError(message, field="output_format")
        uploads = self._with_masks(photo, request, max_pixels)
        is_opaque = self.background == "opaque" or self.output_format == "jpeg"
        return replace(uploads, photo=flatten(photo)) if is_opaque else uploads

    def _with_masks(self, photo: Image.Image, request: Any, max_pixels: int) -> Uploads:
        raise NotImplementedError


class RefinementBody(PhotoBody):
    task, event, needs_prompt = "refine", "image_refinement", False

    n: int = Field(1, ge=1, le=1, description="A refinement has one result, the best of its `candidates`.")
    mask: File | None = Field(None, description="What is broken, in white or as a transparent hole.")
    return_candidates: bool = Field(False, description="Also return every repaint, as a patch.")

    @classmethod
    def request(cls, options: dict[str, Any]) -> Request:
        request = super().request({"prompt": ""} | options)
        assert isinstance(request, Request)
        return request.for_refining()

    def _with_masks(self, photo: Image.Image, request: Request, max_pixels: int) -> Uploads:
        if self.mask is None:
            return Uploads(photo)
        mask = read_mask(self.mask.file, photo, area=request.mask_area, max_pixels=max_pixels)
        return Uploads(photo, mask)

    def submit(self, pipeline: "Pipeline", requests: list[Any], uploads: Uploads, **how: Any) -> Futures:
        options = requests[0].model_dump(exclude={"prompt"}) | how  # with no prompt, the photo's own is used
        return [pipeline.submit_refine(uploads.photo, self.sent.get("prompt"), mask=uploads.mask, **options)]


class EditBody(PhotoBody):
    task, event, request_type = "inpaint", "image_edit", InpaintRequest

    mask: File | None = Field(
        None, description="What to repaint: its transparent part, as at OpenAI, or else its white part."
    )
    object_mask: File | None = Field(None, description="Where the object goes. It is read as `mask` is.")
    input_fidelity: Literal["high", "low"] = Field(
        "high", description="Ignored: unmasked pixels never change."
    )

    def _with_masks(self, photo: Image.Image, request: InpaintRequest, max_pixels: int) -> Uploads:
        read = partial(read_mask, photo=photo, area=request.mask_area, strict=False, max_pixels=max_pixels)
        mask = read(self.mask.file) if self.mask else None
        place = read(self.object_mask.file, name="object_mask") if self.object_mask else None
        if self.mask or request.boxes:
            return Uploads(photo, mask, place, "mask" if self.mask else "boxes")
        if (hole := transparent_part(photo)) is not None:
            return Uploads(photo, hole, place, "transparency")
        return Uploads(photo, None, place)

    def submit(self, pipeline: "Pipeline", requests: list[Any], uploads: Uploads, **how: Any) -> Futures:
        seeds = range(requests[0].seed, requests[0].seed + self.n)
        return pipeline.submit_inpaint_seeds(
            uploads.photo, requests[0], seeds, mask=uploads.mask, object_mask=uploads.object_mask, **how
        )


def _numbers(value: Any) -> list[str]:
    """A form flattens lists, so `1,2,3,4`, `[[1, 2, 3, 4]]` and a field for each number are alike."""
    texts = value if isinstance(value, list) else [value]
    numbers = (found[0] for text in texts for found in re.finditer(r"[^\s,\[\]()]+", str(text)))
    return list(islice(numbers, 4 * (MAX_BOXES + 1)))  # enough to be refused: this is the event loop
