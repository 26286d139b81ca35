"""The routes. They only parse and call."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hoifast import __version__
from hoifast.errors import HoifastError
from hoifast.server.access import Access
from hoifast.server.answers import Images, Model, Models
from hoifast.server.bodies import Body, Edit, Generation, Refinement
from hoifast.server.errors import ErrorBody, Refusal, respond
from hoifast.server.exchange import Exchange
from hoifast.server.metrics import Counting
from hoifast.server.pages import page
from hoifast.server.reading import JSON, MULTIPART, read_form, read_json
from hoifast.server.replies import EVENTS, reply
from hoifast.server.service import Service

FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Refused. The message has the cause."},
    "5XX": {"model": ErrorBody, "description": "Starting, draining, out of time, or failed."},
}


def build(service: Service, access: Access) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="hoifast", version=__version__, docs_url=None, redoc_url=None, responses=FAILURES)
    for kind in Refusal, HoifastError, ClientDisconnect, HTTPException, Exception:
        app.add_exception_handler(kind, respond)
    guarded = [Depends(access)]

    async def place() -> AsyncIterator[Exchange]:
        with Exchange(service) as exchange:  # FastAPI leaves this block when the whole answer has been sent
            yield exchange

    Placed = Annotated[Exchange, Depends(place)]

    def described(body: type[Body], media_type: str) -> dict[str, Any]:
        """Bodies are read by the routes: FastAPI would read them before it checks the key and the queue."""
        content = {media_type: {"schema": body.openapi_schema(service.limits.max_steps)}}
        return {
            "dependencies": guarded,
            "responses": {200: {"model": Images, "content": {EVENTS: {}}, "description": "The images."}},
            "openapi_extra": {"requestBody": {"required": True, "content": content}},
        }

    async def work_on_photo(http: Request, exchange: Exchange, kind: type[Body]) -> Response:
        service.check_task(kind.task)
        async with read_form(http, service.limits.max_upload_mb) as fields:
            await exchange.start(body := kind.parse(fields))
        return await reply(http, exchange, body)

    @app.post("/v1/images/generations", **described(Generation, JSON))
    async def generate(http: Request, exchange: Placed) -> Response:
        """Makes pictures of the prompt, and repairs their weak joints and contacts."""
        service.check_task(Generation.task)
        await exchange.start(body := Generation.parse(await read_json(http)))
        return await reply(http, exchange, body)

    @app.post("/v1/images/edits", **described(Edit, MULTIPART))
    async def edit(http: Request, exchange: Placed) -> Response:
        """Repaints a part of the image: the mask, the boxes, or else where the image is transparent."""
        return await work_on_photo(http, exchange, Edit)

    @app.post("/v1/images/refinements", **described(Refinement, MULTIPART))
    async def refine(http: Request, exchange: Placed) -> Response:
        """Repairs the weak joints and contacts in the image, which the prompt describes."""
        return await work_on_photo(http, exchange, Refinement)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Models:
        """The one model, with its tasks and this server's limits."""
        service.check_ready()
        return Models(data=[service.model])

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Model:
        """That model, by its id."""
        service.check_ready()
        service.check_model(name)
        return service.model

    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 while the process answers."""
        return {"status": service.state}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        """200 while work is taken: 503 until the warm-up is done, and while draining."""
        service.check_ready()
        return {"status": service.state}

    @app.get("/metrics", dependencies=guarded, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """In Prometheus' text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def studio() -> Response:
        return page("studio.html")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return page("docs.html", api=app.openapi())

    app.add_middleware(Counting, metrics=service.metrics, routes=list(app.routes))
    return app
