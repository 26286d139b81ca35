"""What the page's picker calls: on a folder of results, or on a result that the page itself holds."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Json, ValidationError

from hoifast.boxes import area
from hoifast.errors import HoifastError, InputError, Option, spelled
from hoifast.imaging.reading import read_photo
from hoifast.request import refusal
from hoifast.review.candidates import Candidates, parse
from hoifast.review.session import Review
from hoifast.server.access import Access
from hoifast.server.bodies import File
from hoifast.server.errors import Refusal
from hoifast.server.limits import Limits
from hoifast.server.pages import page
from hoifast.server.reading import read_form

MAX_PATCHES = 256


class Form(BaseModel, arbitrary_types_allowed=True):
    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise refusal(error) from None


class Choice(Form):
    image: File
    candidates: File
    choices: Json[list[int]]


class Repaint(Form):
    region: int | None = None
    mask: File | None = None
    prompt: str
    strength: float | None = None


def with_choices(fields: dict[str, Any], max_pixels: int) -> bytes:
    """A refinement's PNG with other choices. The server keeps nothing, so the caller sends all of it back."""
    form = Choice.of(fields)
    candidates = parse(Candidates, form.candidates.file.read(), "candidates")
    boxes = [each.box for each in candidates.covered] + [each.box for each in candidates.chosen(form.choices)]
    if len(boxes) > MAX_PATCHES or sum(map(area, boxes)) > 4 * max_pixels:
        raise InputError("the patches are over this server's limit: choose fewer")
    return candidates.encoded(
        candidates.source(read_photo(form.image.file, max_pixels=max_pixels)), form.choices
    )


def build(review: Review, spell: Callable[[Option], str]) -> FastAPI:
    """It answers this machine alone. Errors are told whole, with options as `spell` writes them."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(Access(None))])

    @app.exception_handler(Refusal)
    @app.exception_handler(HoifastError)
    @app.exception_handler(OSError)
    async def refuse(_http: Request, error: Exception) -> Response:
        message = spelled(error.message, spell) if isinstance(error, HoifastError) else str(error)
        return (error if isinstance(error, Refusal) else Refusal("invalid_value", message)).response()

    @app.get("/")
    def studio() -> Response:
        return page("studio.html", review=True)

    app.get("/pictures")(review.pictures)
    app.get("/pictures/{key}")(review.show)

    @app.put("/pictures/{key}/choices")
    def choose(key: str, choices: Annotated[list[int], Body()]) -> None:
        review.choose(key, choices)

    @app.post("/pictures/{key}/candidates")
    async def repaint(key: str, http: Request) -> dict[str, Any]:
        async with read_form(http, Limits.max_upload_mb) as fields:
            body = Repaint.of(fields)
            options = body.model_dump(include={"prompt", "strength"}, exclude_none=True)
            mask = body.mask.file if body.mask else None
            return await run_in_threadpool(review.repaint, key, body.region, mask, **options)

    return app
