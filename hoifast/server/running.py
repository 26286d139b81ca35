"""Runs the app on uvicorn: it listens at once, takes work when warm, and drains before it stops."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from hoifast.errors import HoifastError, InputError, Option
from hoifast.server.access import Access, is_loopback
from hoifast.server.app import build
from hoifast.server.limits import Limits
from hoifast.server.service import Service

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

log = logging.getLogger(__name__)
SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGINT", "SIGHUP")]
FAILED_SECONDS = 30.0  # for which the probes report a failed pipeline, before the process ends by itself
LAST_BYTES_SECONDS = 10  # for answers that are still on their way when the server stops
HEADER_SECONDS = 30.0
TICK = 0.05


class Connection(H11Protocol):
    """Limits the time for a request's headers. h11 limits their size, which httptools would not."""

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


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError):
        raise InputError(
            Option("host"), f" should be one of this machine's addresses, not {host!r}"
        ) from None
    if not has_key and not is_loopback(str(address[0])):
        raise InputError(
            f"other machines can reach {host}: set HOIFAST_API_KEY, or give ", Option("api_key_file")
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen: {error.strerror}: give another ", Option("host"), " or ", Option("port")
        ) from None
    # asyncio sets this only on sockets that it made. Without it, small answers wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[str]:
    """Answers on another thread during the block, and yields its URL."""
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        app,
        http=Connection,
        log_config=None,
        access_log=False,
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=LAST_BYTES_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="hoifast-http", daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(TICK)
            if not thread.is_alive():
                raise HoifastError("the HTTP server did not start: the log has the cause")
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        server.should_exit = True
        thread.join()


def run(
    load: Callable[[], Pipeline],
    host: str,
    port: int,
    api_key: str | None,
    limits: Limits,
    log_prompts: bool,
    **offer: Any,
) -> None:
    """Serves until a signal, or until the pipeline fails. `offer` is the rest of `Service.open`'s arguments.

    The model loads on the calling thread, so that its failure or a signal ends the start-up at once.
    """
    access, service = Access(api_key), Service(limits)
    with listen(host, port, has_key=api_key is not None) as listener, ExitStack() as stack:
        url = stack.enter_context(serving(build(service, access, log_prompts), listener))
        log.info("Listening on %s, and loading the model.", url)
        service.open(stack.enter_context(load()), **offer)
        with _caught_signals() as signals:
            service.phase = "ready"  # only now, so that a signal drains whatever was accepted
            log.info("Ready: open %s, or point an OpenAI client at %s/v1.", url, url)
            _wait(lambda: bool(signals or service.pipeline.fault))
            if fault := service.pipeline.fault:  # not every supervisor has a probe, but all notice an exit
                end = time.monotonic() + FAILED_SECONDS
                _wait(lambda: bool(signals) or time.monotonic() > end)
                raise HoifastError(fault)
            service.phase = "draining"
            log.info("Draining. A second signal drops the images that are under way (%d).", service.accepted)
            _wait(lambda: not service.accepted or len(signals) > 1)
            service.phase = "stopping"
    log.info("Stopped.")


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    # nohup ignores SIGHUP, and so then does the server.
    wanted = [each for each in SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(until: Callable[[], bool]) -> None:
    """It polls, because a signal handler may take no lock."""
    while not until():
        time.sleep(TICK)
