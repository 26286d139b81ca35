"""What OpenAPI's document says of the endpoints that make images. /docs shows that document."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from hoifast.presets import Guidance
from hoifast.request import DISTILLED
from hoifast.server.answers import Completed, Images, Step
from hoifast.server.bodies import Body, EditBody, PhotoBody, RefinementBody
from hoifast.server.errors import CODES, ErrorBody
from hoifast.server.reading import JSON, MULTIPART
from hoifast.server.replies import EVENTS
from hoifast.server.service import Service
from hoifast.server.uploads import GENTLE_STRENGTH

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
FILES = "image", "mask", "object_mask"
MASK_AREA = "Which part of a mask with transparency is meant. By default the transparent part counts."
STREAMED: dict[str, type[BaseModel]] = {"completed": Completed, "progress": Step}


def responses(body: type[Body]) -> dict[int | str, dict[str, Any]]:
    events = {f"{body.event}.{name}": _reference(model) for name, model in STREAMED.items()}
    stream = {"x-events": events | {"error": _reference(ErrorBody)}}
    return {200: {"model": Images, "content": {EVENTS: stream}, "description": "The images."}}


def completed(document: dict[str, Any], bodies: Mapping[str, type[Body]], service: Service) -> dict[str, Any]:
    """Adds what FastAPI does not know: the events, and the bodies, which the routes read themselves."""
    for model in STREAMED.values():
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schema.pop("$defs", None)  # the JSON answers have them too
        document["components"]["schemas"][model.__name__] = schema
    for path, body in bodies.items():
        content = {MULTIPART if issubclass(body, PhotoBody) else JSON: {"schema": _schema(body, service)}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document


def _reference(model: type) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def _schema(body: type[Body], service: Service) -> dict[str, Any]:
    """The request's fields have the library's descriptions, and this endpoint's defaults."""
    own, fields = body.model_json_schema(), body.request_type.model_json_schema()["properties"]
    options = {name: fields[name] for name in body.options()}
    limits, usual = service.limits, service.completed(body.task, body.request({"prompt": ""}))
    for name, default in usual.model_dump(mode="json").items():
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
    own["properties"]["timeout"]["description"] += f" That is {limits.timeout:g}."
    if body is RefinementBody:
        _describe_refining(options)
    elif body is EditBody:
        options["mask_area"]["description"] = (
            f"{MASK_AREA} So it does for strokes on a clear layer, as at OpenAI."
        )
        options["strength"]["description"] += f" For a whole picture, the default is {GENTLE_STRENGTH}."
    files_first = sorted((options | own["properties"]).items(), key=lambda each: each[0] not in FILES)
    return {
        "type": "object",
        "properties": dict(files_first),
        "required": ["prompt"] * body.needs_prompt + own.get("required", []),
        "additionalProperties": False,
    }


def _describe_refining(options: dict[str, Any]) -> None:
    """Where `Request.for_refining` gives a field another meaning."""
    options["prompt"]["description"] += " By default the photo's stored prompt, or what is detected in it."
    options["method"]["enum"].remove("sag")
    options["method"]["description"] = (
        "How to repair: by resampling regions, by the paper's guidance (pibg), by a round of guidance and "
        "then resampling, or by one of the paper's ablations. `preset`, `inversion` or a PIBG constant "
        "selects pibg."
    )
    del options["guidance"]["properties"]["sag_scale"], options["sampler"]["default"]
    options["sampler"]["enum"] = list(DISTILLED)
    options["sampler"]["description"] = (
        "For a distilled model's candidates. Others are sampled with dpm++2m, and pibg takes ddim."
    )
    options["mask_area"]["description"] = f"{MASK_AREA} Strokes on a clear layer are refused without it."
    options["inversion"]["enum"].remove("replay")
    del options["inversion"]["default"]
    options["inversion"]["description"] += " With pibg the default is direct."
    for name in "steps", "guidance_scale":
        default = options[name].pop("default", None)
        options[name]["description"] += (
            f" It stands for `resample_{name}`. With pibg the default is {default}."
        )
