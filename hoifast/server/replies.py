"""An order's images as one JSON object, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Send

from .answers import Completed, Images, Picture, Step
from .bodies import Body
from .errors import Refusal
from .order import Order

EVENTS = "text/event-stream"
STALL_SECONDS = 60.0


async def reply(http: Request, order: Order, body: Body) -> Response:
    if body.stream:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # nginx would hold events back
        return EventStream(_events(order, body), headers=headers, media_type=EVENTS)
    order.watch(http.receive)
    data = [event async for event in order.events() if isinstance(event, Picture)]
    images = Images(
        created=int(time.time()),
        model=data[0].model,
        output_format=body.output_format,
        size=next(each.size for each in data if each.size),
        data=sorted(data, key=lambda each: each.index),
    )
    return Response(images.model_dump_json(exclude_none=True), media_type="application/json")


class EventStream(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """A client that stays connected and reads nothing must not keep its place in the queue."""

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        with suppress(TimeoutError):  # the server closes the connection of an unfinished answer
            await super().stream_response(send_in_time)


async def _events(order: Order, body: Body) -> AsyncIterator[str]:
    try:
        async for event in order.events():
            if event is None:
                yield ": waiting\n\n"  # keeps proxies from closing the connection
                continue
            told = event if isinstance(event, Step) else _completed(event, body)
            yield f"event: {told.type}\ndata: {told.model_dump_json(exclude_none=True)}\n\n"
    except Refusal as refusal:  # the status has been sent
        yield f"event: error\ndata: {refusal.to_json()}\n\n"


def _completed(picture: Picture, body: Body) -> Completed:
    return Completed(
        **dict(picture),
        type=f"{body.event}.completed",
        created_at=int(time.time()),
        output_format=body.output_format,
    )
