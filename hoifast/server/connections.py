"""uvicorn's HTTP/1.1 connection, with the limit that it lacks: a time for a request's headers."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 30.0


class Connection(H11Protocol):
    """Built on h11, which limits the size of the headers. uvicorn's other parser, httptools, does not."""

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        previous = self.cycle  # it is replaced when the next request's headers end

        def close_if_none_came() -> None:
            if self.cycle is previous:
                self.transport.close()

        self._deadline = self.loop.call_later(HEADER_SECONDS, close_if_none_came)
