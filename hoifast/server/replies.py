"""A request's images as one JSON object, or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from hoifast.server.answers import Completed, Images, Picture, Step, as_json
from hoifast.server.bodies import Body
from hoifast.server.errors import Refusal
from hoifast.server.exchange import Exchange
from hoifast.server.reading import JSON

EVENTS = "text/event-stream"
STALL_SECONDS = 60.0
PIECE = 2**18  # bytes


async def reply(http: Request, exchange: Exchange, body: Body) -> Response:
    exchange.watch(http.receive)
    if body.stream:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # nginx would hold events back
        return Paced(_events(exchange, body), headers=headers, media_type=EVENTS)
    data = [event async for event in exchange.events() if isinstance(event, Picture)]
    first = data[0]  # flagged ones come last
    images = Images(
        **first.model_dump(include={"model", "size", "background"}), output_format=body.output_format, data=[]
    )
    return Paced(_json(images, sorted(data, key=lambda each: each.index)), media_type=JSON)


class Paced(StreamingResponse):
    """Sent no faster than the client reads, or it would wait in the socket's buffer, which nothing limits."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        async def send_in_pieces(message: Message) -> None:
            if not (whole := message.get("body")):
                await send_in_time(message)
                return
            for first in range(0, len(whole), PIECE):
                await send_in_time({**message, "body": whole[first : first + PIECE]})

        try:
            await self.stream_response(send_in_pieces)
        except OSError:  # such as the timeout. The server closes the connection of an unfinished answer.
            raise ClientDisconnect from None


async def _json(images: Images, data: list[Picture]) -> AsyncIterator[str]:
    """A picture at a time: ten photos are hundreds of megabytes, too many for one turn of the event loop."""
    yield images.model_dump_json().removesuffix("]}")  # `data` is its last key
    for each in data:
        yield ("," if each.index else "") + as_json(each)
    yield "]}"


async def _events(exchange: Exchange, body: Body) -> AsyncIterator[str]:
    try:
        async for event in exchange.events():
            if event is None:
                yield ": waiting\n\n"  # keeps proxies from closing the connection
                continue
            kind = {"type": f"{body.event}.completed", "output_format": body.output_format}
            told = event if isinstance(event, Step) else Completed.model_validate(dict(event) | kind)
            yield f"event: {told.type}\ndata: {as_json(told)}\n\n"
    except Refusal as refusal:  # the status has been sent
        exchange.record.refusal = refusal
        yield f"event: error\ndata: {refusal.to_json()}\n\n"
