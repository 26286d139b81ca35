"""Each request's id, its line in the log, and its count in the metrics."""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hoifast.server.errors import Refusal, refusal_for

log = logging.getLogger(__name__)

REQUEST_ID = r"[A-Za-z0-9_.:=+/-]{1,128}"  # any other is replaced
PROBES = ("/health", "/ready", "/metrics")
PRIVATE_FIELDS = ("prompt", "negative_prompt", "object")  # a refusal of one may quote it
BUCKETS = (0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)


class Metrics:
    """In a registry apart from that of an app that mounts this one. No label takes a client's value."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("hoifast_requests", "Requests answered.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "hoifast_request_seconds",
            "Time to a whole answer of 200.",
            ["route"],
            registry=own,
            buckets=BUCKETS,
        )
        self.images = Counter("hoifast_images", "Images by their end.", ["task", "outcome"], registry=own)

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"hoifast_{name}", help, registry=self.registry).set_function(read)


@dataclass
class Record:
    """What a route adds to its request's log line."""

    seed: int | None = None  # of the first image
    images: int | None = None
    prompt: str | None = None
    refusal: Refusal | None = None  # the status is 200 if a stream had begun


def record_of(scope: Scope) -> Record:
    return scope.setdefault("hoifast.record", Record())


class Recording:
    """ASGI middleware. It also answers whatever a route raises, so that no failure is logged twice."""

    def __init__(
        self, app: ASGIApp, metrics: Metrics, routes: Collection[BaseRoute], log_prompts: bool
    ) -> None:
        self.app, self.metrics, self.routes, self.log_prompts = app, metrics, routes, log_prompts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        began, record, status = time.perf_counter(), record_of(scope), None
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if re.fullmatch(REQUEST_ID, given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-ID"] = request_id
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception as error:
            record.refusal = refusal_for(error)
            if status is None:
                await record.refusal.response()(scope, receive, send_with_id)
        finally:
            seconds, status = time.perf_counter() - began, status or 500
            route = scope["route"].path if scope.get("route") in self.routes else "other"
            self.metrics.requests.labels(route, status).inc()
            if status == 200:
                self.metrics.seconds.labels(route).observe(seconds)
            if route not in PROBES or status == 500:
                fields = {"id": request_id, "method": scope["method"], "path": scope["path"][:200]}
                self._log(record, **fields, status=status, seconds=round(seconds, 3))
        return None

    def _log(self, record: Record, **fields: Any) -> None:
        fields |= {"seed": record.seed, "images": record.images}
        if self.log_prompts:
            fields["prompt"] = record.prompt
        level, traceback = logging.INFO, None
        if refusal := record.refusal:
            level = logging.ERROR if refusal.status >= 500 else logging.WARNING
            traceback = refusal.cause if refusal.code == "internal_error" else None
            fields |= {"error": refusal.code, "param": refusal.param}
            if self.log_prompts or refusal.param not in PRIVATE_FIELDS:
                cause = refusal.cause
                fields["cause"] = f"{type(cause).__name__}: {cause}" if cause else str(refusal)
        fields = {name: value for name, value in fields.items() if value is not None}
        line = " ".join(f"{name}={_quoted(value)}" for name, value in fields.items())
        log.log(level, "%s", line, exc_info=traceback, extra={"request": fields})


class JsonFormatter(logging.Formatter):
    """One JSON object a line. A request's fields are keys, in place of its message."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": moment, "level": record.levelname, "message": record.getMessage()}
        if fields := getattr(record, "request", None):
            entry |= {"message": "request", **fields}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _quoted(value: object) -> str:
    """As logfmt has it. Nothing that a client sends can start a new line."""
    return str(value) if re.fullmatch(r"[\w./:+-]+", str(value), re.ASCII) else json.dumps(value)
