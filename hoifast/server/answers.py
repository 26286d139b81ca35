"""What clients get: OpenAI's objects, with what hoifast knows of each image as further keys."""

import base64
import time
from dataclasses import replace
from typing import Literal

from PIL import Image, ImageOps
from pydantic import BaseModel, Field

from hoifast.boxes import Box
from hoifast.errors import Option, spelled
from hoifast.imaging import png
from hoifast.imaging.origin import Origin
from hoifast.imaging.reading import encode_lossy
from hoifast.prompts import lora_tags
from hoifast.repairing.records import Outcome
from hoifast.request import TaskName
from hoifast.result import Result
from hoifast.review.candidates import Candidates
from hoifast.server.bodies import Body, GenerationBody, RefinementBody
from hoifast.server.errors import for_clients
from hoifast.server.limits import Limits
from hoifast.server.uploads import Region, Uploads

Background = Literal["opaque", "transparent"]
Crop = tuple[int, int, int, int]
Phase = Literal["starting", "ready", "draining", "stopping"]
Points = list[list[float]]
PUBLIC_ORIGIN = {"task", "model", "revision", "clip_skip", "engine", "dtype"}


def _now() -> int:
    return int(time.time())


class Repair(BaseModel):
    """A weak joint or hand that is better in the result."""

    person: int = Field(description="Whose it is. The most clearly detected person is 0.")
    part: str = Field(description="Its name, such as `left knee`.")
    before: float = Field(description="The pose model's confidence in it, before the repair.")
    after: float = Field(description="The same after the repair.")


class Candidate(BaseModel):
    """One repaint of a weak region."""

    seed: int = Field(description="Its own seed, which follows from the request's.")
    strength: float = Field(description="Its own strength, before rounding down to whole steps.")
    score: float | None = Field(description="The picture's score with it in place. null if it was flagged.")
    verdict: str = Field(description="`chosen`, or why it lost.")


class Attempt(BaseModel):
    """The resampling of one region."""

    parts: list[str] = Field(
        description="What it is, such as `left arm`. Empty if the request gave the region."
    )
    box: Box = Field(description="What was repainted lies within this, as X1,Y1,X2,Y2.")
    crop: Crop = Field(description="The part of the picture that the model saw, as X1,Y1,X2,Y2.")
    candidates: list[Candidate] = Field(description="The repaints that were tried.")


class Round(BaseModel):
    """The draft or the photo, or the picture after one round of repair."""

    score: float | None = Field(description="The mean confidence of its joints. null if it was not scored.")
    flagged: bool = Field(description="Whether the safety checker withheld it.")
    joints: Points = Field(description="Each body joint's x, y and confidence, 17 for each person.")
    part_joints: Points = Field(description="The same for hands and animals.")
    contacts: Points = Field(
        description="Pairs of rows, a joint and then a point on the object: x, y, distance."
    )
    attempts: list[Attempt] = Field(description="The regions that this round resampled.")


class Picture(BaseModel):
    """One image. Keys that do not apply are left out."""

    b64_json: str | None = Field(None, description="The file in base64, unless it is flagged or in `url`.")
    url: str | None = Field(None, description="With `response_format` url: the file as a data: URL.")
    explanation: str | None = Field(None, description="With `explain`: a PNG in base64.")
    draft: str | None = Field(None, description="With `draft`, if a repair changed it: a PNG in base64.")
    candidates: Candidates | None = Field(
        None, description="With `return_candidates`: each region's repaints."
    )
    index: int = Field(description="Its place among the request's images, from 0.")
    model: str = Field(description="The checkpoint that made it.")
    lora_set: str | None = Field(None, description="The LoRA set that it was made with.")
    size: str | None = Field(None, description="WIDTHxHEIGHT.")
    sampled_size: str | None = Field(
        None, description="The size that all of it was sampled at, and `rounds` refer to."
    )
    background: Background = Field("opaque", description="Whether any of it is transparent.")
    region: Region | None = Field(
        None, description="What an edit repainted. `subject` is the detected person and object."
    )
    # These come from `Result.to_json`. Its other keys, such as `model_path`, stay on the server.
    summary: str = Field(description="What was repaired or repainted, in words, or `unchanged`.")
    seed: int = Field(description="The seed that repeats it.")
    flagged: bool = Field(description="Whether the safety checker withheld it.")
    engine: str = Field(description="What ran the networks.")
    warnings: list[str] = Field(description="What was ignored or skipped, and why.")
    timings: dict[str, float] = Field(description="Seconds for each stage, and in `total`.")
    outcome: Outcome | None = Field(None, description="Which of the three ends a repair came to.")
    changed: bool | None = Field(None, description="Whether a repair changed the draft or the photo.")
    repairs: list[Repair] | None = Field(None, description="What is better in the result.")
    best_round: int | None = Field(None, description="Which of `rounds` the image is.")
    rounds: list[Round] | None = Field(None, description="The draft or the photo, and then each round.")
    object: str | None = Field(None, description="The object that an edit placed.")
    placement: str | None = Field(None, description="Which attention placed it.")
    crop: Crop | None = Field(
        None, description="The part of an edit's photo that the model saw, as X1,Y1,X2,Y2."
    )


class Images(BaseModel):
    """The answer to a request that is not streamed."""

    created: int = Field(default_factory=_now, description="The Unix time of the answer.")
    model: str = Field(description="The checkpoint that made the images.")
    size: str = Field(description="WIDTHxHEIGHT.")
    output_format: str = Field(description="The format of the files.")
    background: Background = Field(description="Whether any of an image is transparent.")
    data: list[Picture] = Field(description="The images, in order.")


class Completed(Picture):
    """One image of a stream. Images come as they are done, always in `b64_json`, and flagged ones last."""

    type: str = Field(description="The event's name.")
    created_at: int = Field(default_factory=_now, description="The Unix time of the event.")
    output_format: str = Field(description="The format of the file.")
    quality: Literal["auto"] = Field("auto", description="OpenAI's clients expect it.")


class Step(BaseModel):
    """A denoising step has ended. It is sent only with `progress`, because OpenAI has no such event."""

    type: str = Field(description="The event's name.")
    index: int = Field(description="Which of the request's images it belongs to.")
    stage: str = Field(description="What is being sampled, such as `draft` or `round 1`.")
    step: int = Field(description="How many of the stage's steps are done.")
    steps: int = Field(description="How many it has.")


class Model(BaseModel):
    """The served checkpoint, or that with one of its LoRA sets."""

    id: str = Field(description="Its name.")
    object: Literal["model"] = Field(default="model", description="OpenAI's clients expect it.")
    created: int = Field(default_factory=_now, description="The Unix time at which it was ready.")
    owned_by: str = Field(default="hoifast", description="OpenAI's clients expect it.")
    tasks: list[TaskName] = Field(description="What the server offers. `inpaint` is edits.")
    lora_sets: list[str] = Field(description="The checkpoint's sets. Each is listed as a model too.")
    native_size: int = Field(description="The side of the square that `auto` means.")
    has_adapter: bool = Field(description="Whether edits have a ControlNet, which places `object`.")
    engine: str = Field(description="What runs the networks.")
    limits: Limits = Field(description="What a request may ask for.")


class Models(BaseModel):
    """What a request can name as its `model`."""

    object: Literal["list"] = Field(default="list", description="OpenAI's clients expect it.")
    data: list[Model] = Field(description="The checkpoint, and then its LoRA sets.")


class Status(BaseModel):
    """A probe's answer."""

    status: Phase = Field(description="What the server is doing.")


def published(result: Result, load_notes: frozenset[str]) -> Result:
    """Without the names and hashes of the server's files, in its PNGs or in its warnings."""
    request = result.request
    warnings = [
        spelled(each, for_clients)
        for each in result.warnings
        if each not in load_notes and Option("loras") not in getattr(each, "parts", ())
    ]
    # The same words for every tag, or callers could find the files' names by trying them.
    if request.prompt_syntax == "a1111" and lora_tags(f"{request.prompt} {request.negative_prompt}"):
        warnings.append("A <lora:…> tag has no effect here: choose one of /v1/models as `model`.")
    public = Origin(**result.origin.model_dump(include=PUBLIC_ORIGIN), loras=())
    return replace(result, origin=public, warnings=tuple(warnings))


def picture(
    result: Result, index: int, body: Body, uploads: Uploads | None, load_notes: frozenset[str]
) -> Picture:
    """It encodes, so it does not belong on the event loop."""
    result = published(result, load_notes)
    told = Picture.model_validate(
        result.to_json()
        | {"index": index, "model": result.origin.model, "summary": result.summary}
        | {"lora_set": result.request.lora_set}
    )
    if (image := result.image) is None:
        return told
    if uploads and uploads.region:
        told.region = uploads.region
        told.summary = f"repainted {'all but ' * result.request.invert_mask}{uploads.region_name}"
    size = body.dimensions if isinstance(body, GenerationBody) and body.dimensions else image.size
    told.size = "{}x{}".format(*size)
    told.warnings += body.warnings(size)
    sampled = result.trace.before.size if told.region == "image" and result.trace else image.size
    if sampled != size:
        told.sampled_size = "{}x{}".format(*sampled)
        told.warnings.append(f"It was sampled at {told.sampled_size}, which suits this model, and resized.")
    told.background = "transparent" if image.mode == "RGBA" else "opaque"
    encoded = _base64(_file(result, result.best_round, size, body.output_format, body.output_compression))
    if body.response_format == "url" and not body.stream:  # OpenAI's events have no `url`
        told.url = f"data:image/{body.output_format};base64,{encoded}"
    else:
        told.b64_json = encoded
    if body.explain:
        told.explanation = _base64(png.encode(result.explain()))
    if isinstance(body, GenerationBody) and body.draft and result.changed:
        told.draft = _base64(_file(result, 0, size))
    if isinstance(body, RefinementBody) and body.return_candidates:
        told.candidates = Candidates.of_result(result)
    return told


def as_json(answer: BaseModel) -> str:
    """Without its own keys that are None. Those of the objects inside it stay."""
    return answer.model_dump_json(exclude={name for name, value in answer if value is None})


def _file(
    result: Result, round: int, size: tuple[int, int], format: str = "png", quality: int = 100
) -> bytes:
    image = result.rounds[round].image
    assert image is not None
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    if format == "png":
        settings = png.Settings(
            request=result.request, origin=result.origin, round=round, outcome=result.outcome
        )
        return png.encode(image, settings)
    return encode_lossy(image, format, quality)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
