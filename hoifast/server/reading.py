"""Reads a JSON or a multipart body into one mapping, within limits of size and time."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request
from starlette.types import Message

from hoifast.errors import InputError
from hoifast.request import MAX_BOXES
from hoifast.server.errors import Refusal

JSON, MULTIPART = "application/json", "multipart/form-data"
TEXT_MB = 1  # it is parsed on the event loop, and the longest prompts need a quarter of this
UPLOAD_SECONDS = 120.0


async def read_json(http: Request) -> dict[str, Any]:
    async with _bounded(http, JSON, TEXT_MB) as bounded:
        body = await bounded.body()
    fields = parse_json(body, "the body")
    if not isinstance(fields, dict):
        raise InputError('the body should be a JSON object, such as {"prompt": "a person riding a horse"}')
    return fields


@asynccontextmanager
async def read_form(http: Request, megabytes: float) -> AsyncIterator[dict[str, Any]]:
    """The files stay open inside the block."""
    async with _bounded(http, MULTIPART, megabytes) as bounded:
        form = await bounded.form(max_files=16, max_fields=4 * MAX_BOXES + 100)  # a field for each number
    try:
        _check_size(
            "text", sum(len(value) for _, value in form.multi_items() if isinstance(value, str)), TEXT_MB
        )
        yield _nested(form.multi_items())
    finally:
        await form.close()


def parse_json(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


@asynccontextmanager
async def _bounded(http: Request, media_type: str, megabytes: float) -> AsyncIterator[Request]:
    """A declared length is refused unread. A chunked body declares none, so bytes are counted too."""
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise Refusal("unsupported_media_type", f"send this request as {media_type}")
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await http.receive()
        received += len(message.get("body", b""))
        _check_size("body", received, megabytes)
        return message

    _check_size("body", int(http.headers.get("content-length", 0)), megabytes)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            yield Request(http.scope, receive)
    except TimeoutError:
        raise Refusal("upload_timeout", f"the body did not arrive in {UPLOAD_SECONDS:g} s") from None


def _check_size(name: str, size: int, megabytes: float) -> None:
    if size > megabytes * 1e6:
        raise Refusal("body_too_large", f"the {name} is over this server's limit of {megabytes:g} MB")


def _nested(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The openai client sends a list as `name[]`, and a mapping as `name[key]`. A repeated name is a list."""
    values: dict[tuple[str, str | None], list[Any]] = {}
    lists = set()
    for label, value in items:
        parts = re.fullmatch(r"(\w+)(?:\[(\w+)\])?((?:\[\])*)", label)
        place = (parts[1], parts[2]) if parts else (label, None)
        values.setdefault(place, []).append(value)
        if (parts and parts[3]) or len(values[place]) > 1:
            lists.add(place)
    fields: dict[str, Any] = {}
    for (name, key), found in values.items():
        value = found if (name, key) in lists else found[0]
        if key is None:
            fields[name] = value
        elif (name, None) in values:
            raise InputError(f"give either {name} or {name}[{key}]", field=name)
        else:
            fields.setdefault(name, {})[key] = value
    return fields
