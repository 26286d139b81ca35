"""The routes. They only parse and call."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hoifast import __version__
from hoifast.server.access import Access
from hoifast.server.answers import Model, Models, Status
from hoifast.server.bodies import Body, EditBody, GenerationBody, RefinementBody
from hoifast.server.errors import CODES, refusal_for
from hoifast.server.exchange import Exchange
from hoifast.server.monitoring import Recording, record_of
from hoifast.server.pages import page
from hoifast.server.reading import read_form, read_json
from hoifast.server.reference import FAILURES, completed, responses
from hoifast.server.replies import Paced, reply
from hoifast.server.review import with_choices
from hoifast.server.service import Service
from hoifast.server.uploads import preview


def build(service: Service, access: Access, log_prompts: bool = False) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="hoifast", version=__version__, docs_url=None, redoc_url=None, responses=FAILURES)
    guarded = [Depends(access)]

    @app.exception_handler(HTTPException)
    async def pass_on(_http: Request, error: HTTPException) -> Response:
        raise refusal_for(error)  # `Recording` answers every failure

    async def place(http: Request) -> AsyncIterator[Exchange]:
        # FastAPI leaves this block when the whole answer has been sent.
        with Exchange(service, record_of(http.scope)) as exchange:
            yield exchange

    Placed = Annotated[Exchange, Depends(place)]

    bodies: dict[str, type[Body]] = {}

    def images(path: str, body: type[Body]) -> Any:
        """The route reads its own body, which FastAPI would do before it checks the key and the queue."""
        bodies[path] = body
        return app.post(path, dependencies=guarded, responses=responses(body))

    async def work_on_photo(http: Request, exchange: Exchange, kind: type[Body]) -> Response:
        service.check_task(kind.task)
        async with read_form(http, service.limits.max_upload_mb) as fields:
            await exchange.start(body := kind.parse(fields))
        return await reply(http, exchange, body)

    @images("/v1/images/generations", GenerationBody)
    async def generate(http: Request, exchange: Placed) -> Response:
        """Makes pictures of the prompt, and repairs their weak joints and contacts."""
        service.check_task(GenerationBody.task)
        await exchange.start(body := GenerationBody.parse(await read_json(http)))
        return await reply(http, exchange, body)

    @images("/v1/images/edits", EditBody)
    async def edit(http: Request, exchange: Placed) -> Response:
        """Repaints the mask or the boxes.

        With neither, it repaints the image's transparent part. Failing that, the whole picture changes
        gently, at a `strength` of 0.4 by default. Only with `object` is the detected person repainted, along
        with what they hold; `invert_mask` repaints all but them. The answer's `region` says which it was.
        """
        return await work_on_photo(http, exchange, EditBody)

    @images("/v1/images/refinements", RefinementBody)
    async def refine(http: Request, exchange: Placed) -> Response:
        """Repairs the weak joints and hands in the image, or what the mask or the boxes say is broken."""
        return await work_on_photo(http, exchange, RefinementBody)

    @app.post("/preview", dependencies=guarded, include_in_schema=False)
    async def preview_for_page(http: Request, _place: Placed) -> Response:
        async with read_form(http, service.limits.max_upload_mb) as fields:
            image = EditBody.parse(fields | {"prompt": ""}).image
            content = await service.off_loop(preview, image.file, service.limits.max_photo_pixels)
        return Paced([content], media_type="image/png")

    @app.post("/choose", dependencies=guarded, include_in_schema=False)
    async def choose_for_page(http: Request, _place: Placed) -> Response:
        async with read_form(http, service.limits.max_upload_mb) as fields:
            content = await service.off_loop(with_choices, fields, service.limits.max_photo_pixels)
        return Paced([content], media_type="image/png")

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Models:
        """The checkpoint and its LoRA sets, each with its tasks and this server's limits."""
        service.check_ready()
        return Models(data=list(service.models.values()))

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Model:
        """One of those, by its id."""
        service.check_ready()
        return service.model_named(name)

    @app.get("/health")
    async def health() -> Status:
        """For a liveness probe. It is 503 once the pipeline has failed, which only a restart mends."""
        service.check_alive()
        return Status(status=service.phase)

    @app.get("/ready")
    async def ready() -> Status:
        """For a readiness probe. It is 503 until the warm-up is done, while draining, and after a failure."""
        service.check_ready()
        return Status(status=service.phase)

    @app.get("/metrics", dependencies=guarded, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """In Prometheus' text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def studio() -> Response:
        return page("studio.html")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return page("docs.html", api=app.openapi(), codes=CODES)

    plain_document = app.openapi
    app.openapi = lambda: completed(plain_document(), bodies, service)  # type: ignore[method-assign]
    app.add_middleware(Recording, service.metrics, list(app.routes), log_prompts)
    return app
