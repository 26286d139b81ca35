"""What the page's picker calls: on a folder of results, or on a result that the page itself holds."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Json

from hoifast.boxes import area
from hoifast.errors import HoifastError, InputError, Option, spelled
from hoifast.imaging.reading import read_photo
from hoifast.request import Options
from hoifast.review.candidates import Candidates, parse
from hoifast.review.session import Review
from hoifast.server.access import Access
from hoifast.server.bodies import File
from hoifast.server.errors import Refusal
from hoifast.server.limits import Limits
from hoifast.server.pages import page
from hoifast.server.reading import read_form

MAX_PATCHES = 256


class Choice(Options, arbitrary_types_allowed=True):
    image: File
    candidates: File
    choices: Json[list[int]]


class Repaint(Options, arbitrary_types_allowed=True):
    region: int | None = None
    mask: File | None = None
    prompt: str
    strength: float | None = None


def with_choices(fields: dict[str, Any], max_pixels: int) -> bytes:
    """A refinement's PNG with other choices. The server keeps nothing, so the caller sends all of it back."""
    form = Choice(**fields)
    candidates = parse(Candidates, form.candidates.file.read(), "candidates")
    boxes = [each.box for each in candidates.covered] + [each.box for each in candidates.chosen(form.choices)]
    if len(boxes) > MAX_PATCHES or sum(map(area, boxes)) > 4 * max_pixels:
        raise InputError("the patches are over this server's limit: choose fewer")
    result = read_photo(form.image.file, max_pixels=max_pixels)
    return candidates.encoded(candidates.source(result), form.choices)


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
            body = Repaint(**fields)
            options = body.model_dump(include={"prompt", "strength"}, exclude_none=True)
            mask = body.mask.file if body.mask else None
            warnings = await run_in_threadpool(review.repaint, key, body.region, mask, **options)
        shown = await run_in_threadpool(review.show, key)
        return shown | {"warnings": [spelled(each, spell) for each in warnings]}

    return app
