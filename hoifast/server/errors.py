"""Every failure as OpenAI's error object.

Of the library's messages, only those of `InputError` reach a client. The others, which may name the server's
files, are answered with fixed words and go to the log.
"""

import json
from typing import NamedTuple

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from hoifast.errors import DeadlineExceeded, InputError, NotFinite, Option, OutOfMemory, spelled
from hoifast.loading.spec import OPTIONS


class Code(NamedTuple):
    status: int
    meaning: str


CODES = {
    "bad_request": Code(400, "The form cannot be parsed."),
    "moderation_blocked": Code(400, "The safety checker flagged every image, so none is sent."),
    "invalid_api_key": Code(401, "The key is missing or wrong."),
    "not_local": Code(403, "The server has no key, and the request is not from its own machine."),
    "foreign_origin": Code(403, "The server has no key, and another site's page sent the request."),
    "not_found": Code(404, "There is no such endpoint."),
    "model_not_found": Code(404, "`model` is neither in /v1/models nor one of OpenAI's."),
    "task_not_served": Code(404, "The server was started without this endpoint's task."),
    "method_not_allowed": Code(405, "The endpoint takes another HTTP method."),
    "upload_timeout": Code(408, "The body did not arrive in time."),
    "body_too_large": Code(413, "The body is over the server's limit."),
    "unsupported_media_type": Code(415, "The body should be JSON or a multipart form, as the endpoint says."),
    "unknown_parameter": Code(422, "The endpoint has no such field."),
    "invalid_value": Code(422, "A field or a file cannot be used, or is over one of the server's limits."),
    "not_finite": Code(422, "Sampling gave NaN or infinity, as extreme scales make it do."),
    "queue_full": Code(429, "The queue has no room. Try again after `Retry-After` seconds."),
    "client_left": Code(499, "The client closed the connection. Only the log and the metrics show this."),
    "internal_error": Code(500, "The server failed. Its log has the cause, under the `X-Request-ID`."),
    "starting": Code(503, "The model is still loading."),
    "draining": Code(503, "The server is finishing its accepted work before it stops."),
    "stopping": Code(503, "The server stopped before the images were done."),
    "failed": Code(503, "The pipeline can run nothing more, and the process must be restarted."),
    "out_of_memory": Code(503, "The GPU had no room for the request, even alone."),
    "timeout": Code(504, "The images were not done within `timeout`, or the server's own limit."),
}
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
    504: {"X-Should-Retry": "false"},  # the openai client would repeat the same work twice
}
OPERATORS_OPTIONS = {*OPTIONS} - {"model"}
FIELDS = {"width": "size", "height": "size", "box": "boxes"}  # where a client's name differs from Python's


class Error(BaseModel):
    """What went wrong."""

    message: str = Field(description="The cause and the remedy, in one line.")
    type: str = Field(description="OpenAI's name for the kind of error.")
    param: str | None = Field(description="The field at fault, if one is.")
    code: str = Field(description="Which error it is, such as `queue_full`.")


class ErrorBody(BaseModel):
    """The answer to a request that failed."""

    error: Error = Field(description="OpenAI's error object.")


class Refusal(Exception):
    """An error that is ready for a client. `cause` is for the log alone."""

    def __init__(
        self, code: str, message: str, *, param: str | None = None, cause: Exception | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.cause, self.status = code, param, cause, CODES[code].status
        self.headers = dict(HEADERS.get(self.status, {}))

    def to_json(self) -> str:
        """In ASCII, because a message may quote a client's text that is not valid Unicode."""
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return json.dumps(
            {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
        )

    def response(self) -> Response:
        return Response(self.to_json(), self.status, self.headers, "application/json")


def for_clients(option: Option) -> str:
    """A client's spelling of an option that a message names."""
    name = f"`{FIELDS.get(option.name, option.name)}`"
    if option.name in OPERATORS_OPTIONS:
        name = f"the server's {name} setting"
    return name if option.value is None else f"{name} {json.dumps(option.value, default=str)}"


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case InputError(field=field):
            param = None if field in OPERATORS_OPTIONS else FIELDS.get(field or "", field)
            return Refusal("invalid_value", spelled(error.message, for_clients), param=param)
        case NotFinite():  # its own message quotes the prompt, so it stays out of the log
            return Refusal("not_finite", "sampling gave NaN or infinity: use milder scales")
        case OutOfMemory():
            message = "the server's GPU is out of memory: ask for a smaller image, or try later"
            return Refusal("out_of_memory", message, cause=error)
        case DeadlineExceeded():
            return Refusal("timeout", "the images were not done in time: ask for less, or try later")
        case ClientDisconnect():
            return Refusal("client_left", "the client left")
        case HTTPException(status_code=404):
            return Refusal("not_found", "there is no such endpoint: /docs lists them, most under /v1")
        case HTTPException():
            refusal = Refusal(
                "method_not_allowed" if error.status_code == 405 else "bad_request", error.detail
            )
            refusal.headers.update(error.headers or {})
            return refusal
    return Refusal("internal_error", "the server failed at this request: its log has the cause", cause=error)
