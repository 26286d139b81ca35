"""What OpenAPI's document says of the endpoints that make images. /docs shows that document."""

from typing import Any

from pydantic import BaseModel

from hoifast.presets import Guidance
from hoifast.server.answers import Completed, Images, Step
from hoifast.server.bodies import Body, RefinementBody
from hoifast.server.errors import CODES, ErrorBody
from hoifast.server.limits import Limits
from hoifast.server.replies import EVENTS

FAILURES: dict[int | str, dict[str, Any]] = {
    f"{first}XX": {
        "model": ErrorBody,
        "description": "\n".join(
            f"- {code.status} `{name}`: {code.meaning}"
            for name, code in CODES.items()
            if code.status // 100 == first
        ),
    }
    for first in (4, 5)
}
STREAMED: dict[str, type[BaseModel]] = {"completed": Completed, "progress": Step}


def described(body: type[Body], media_type: str, limits: Limits) -> dict[str, Any]:
    """A route's arguments. It reads its own body, which FastAPI would do before it checks the key."""
    events = {f"{body.event}.{name}": _reference(model) for name, model in STREAMED.items()}
    stream = {"x-events": events | {"error": _reference(ErrorBody)}}
    content = {media_type: {"schema": _schema(body, limits)}}
    return {
        "responses": {200: {"model": Images, "content": {EVENTS: stream}, "description": "The images."}},
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def add_events(document: dict[str, Any]) -> dict[str, Any]:
    """FastAPI knows only the models of JSON answers. Those inside the events are among them."""
    for model in STREAMED.values():
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schema.pop("$defs", None)
        document["components"]["schemas"][model.__name__] = schema
    return document


def _reference(model: type) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def _schema(body: type[Body], limits: Limits) -> dict[str, Any]:
    """The request's fields have the library's descriptions, and this endpoint's defaults."""
    own, fields = body.model_json_schema(), body.request_type.model_json_schema()["properties"]
    options = {name: fields[name] for name in body.options()}
    for name, default in body.request({"prompt": ""}).model_dump(mode="json").items():
        if "default" in options.get(name, {}):
            options[name]["default"] = default
    for name in {"steps", "resample_steps"} & options.keys():
        bounded = options[name].get("anyOf", [options[name]])[0]
        bounded["maximum"] = min(bounded["maximum"], limits.max_steps)
    own["properties"]["n"]["maximum"] = min(own["properties"]["n"]["maximum"], limits.max_queue)
    if "guidance" in options:
        options["guidance"] = Guidance.model_json_schema() | {
            "description": options["guidance"]["description"]
        }
    if body is RefinementBody:
        _describe_refining(options)
    files = {
        name: own["properties"][name]
        for name in ("image", "mask", "object_mask")
        if name in own["properties"]
    }
    return {
        "type": "object",
        "properties": files | options | own["properties"],
        "required": ["prompt"] * body.needs_prompt + own.get("required", []),
        "additionalProperties": False,
    }


def _describe_refining(options: dict[str, Any]) -> None:
    """Where `Request.for_refining` gives a field another meaning."""
    options["prompt"]["description"] += " By default the photo's stored prompt, or what is detected in it."
    options["method"]["enum"].remove("sag")
    options["method"]["description"] += " Giving `preset`, `inversion` or a PIBG constant selects pibg."
    options["inversion"]["enum"].remove("replay")
    del options["inversion"]["default"]
    options["inversion"]["description"] += " With pibg the default is direct."
    for name in "steps", "guidance_scale":
        default = options[name].pop("default", None)
        options[name]["description"] += (
            f" It stands for `resample_{name}`. With pibg the default is {default}."
        )
