"""Every failure as OpenAI's error object, which says nothing of the server's files."""

import json
import logging
import re

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from hoifast.errors import DeadlineExceeded, InputError, NotFinite

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it. No one receives it, but logs and metrics do.
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
    504: {"X-Should-Retry": "false"},  # the openai client would repeat the same work twice
}
# The library's messages name the command line's options. These are what a client has in their place.
FIELDS = {
    "--mask": "`mask`",
    "--box": "`boxes`",
    "--object": "`object`",
    "--object-box": "`object_box`",
    "--object-mask": "`object_mask`",
    "--control-scale": "`control_scale`",
    "--placement": "`placement`",
    "--placement prompt": '`placement` "prompt"',
    "give --adapter": "start the server with --adapter",
}
_OPTIONS = re.compile(rf"(?<!\S)({'|'.join(sorted(FIELDS, key=len, reverse=True))})(?![\w-])")


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Error


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, dict(HEADERS.get(status, {}))
        kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.error = {"message": message, "type": kind, "param": param, "code": code}

    def to_json(self) -> str:
        """In ASCII, because a message may quote a client's text that is not valid Unicode."""
        return json.dumps({"error": self.error})


def for_clients(text: str) -> str:
    """A message of the library, with fields for options, and without the folders that an engine may name."""
    text = _OPTIONS.sub(lambda option: FIELDS[option[0]], text)
    return re.sub(r"""(?<![\w/])(?:/[^\s/'"]+){2,}""", "[path]", text)


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case InputError():
            return Refusal(422, "invalid_value", for_clients(str(error)))
        case NotFinite():
            log.warning("A request failed: %s", error)
            return Refusal(422, "not_finite", "sampling gave NaN or infinity: use milder scales")
        case DeadlineExceeded():
            return Refusal(504, "timeout", "the images were not done in time: ask for less, or try later")
        case ClientDisconnect():
            return Refusal(CLIENT_LEFT, "client_left", "the client left")
        case HTTPException(status_code=404):
            return Refusal(404, "not_found", "there is no such endpoint: /docs lists them, most under /v1")
        case HTTPException():
            refusal = Refusal(error.status_code, "bad_request", error.detail)
            refusal.headers.update(error.headers or {})
            return refusal
    log.error("A request failed.", exc_info=error)
    return Refusal(500, "internal_error", "the server failed at this request: its log has the cause")


async def respond(_http: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    return Response(refusal.to_json(), refusal.status, refusal.headers, "application/json")
