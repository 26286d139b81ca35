"""schemathesis against a running server. `HOIFAST_FUZZ_EXAMPLES=1000` goes deeper."""

import json
import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from hoifast import InpaintRequest, Request, read_settings
from tests.server.support import EDITS, GENERATIONS, REFINEMENTS, as_file, image_of

EXAMPLES = int(os.environ.get("HOIFAST_FUZZ_EXAMPLES", 15))
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


@pytest.mark.parametrize("path", [GENERATIONS, EDITS, REFINEMENTS, "/v1/models/{name}"])
def test_made_up_requests_get_documented_answers_and_no_5xx(serve, photo, path):
    client, statuses = serve(max_work=500), Counter()
    document = client.get("/openapi.json").json()
    (method,) = document["paths"][path]
    operation = schemathesis.openapi.from_dict(document)[path][method]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(cases, st.data())
    def fuzz(case, data):
        def send():
            response = case.call(base_url=client.url)
            late = response.status_code == 504 and "timeout" in case.body  # as it asked
            case.validate_response(response, checks=CHECKS[late:])
            statuses[response.status_code] += 1

        send()
        # Made-up bodies nearly always fail the first check, so a few of their fields also go into a good one.
        if isinstance(case.body, dict) and (names := sorted(case.body.keys() - {"image"})):
            kept = data.draw(st.sets(st.sampled_from(names), max_size=3))
            case.body = good | {name: case.body[name] for name in kept}
            send()

    good = {"prompt": "a person riding a horse", "steps": 2} | {
        EDITS: {"image": as_file(photo)[1], "boxes": "40,30,100,90", "object": "horse"},
        REFINEMENTS: {"image": as_file(photo)[1], "rounds": 1},
    }.get(path, {"rounds": 1})
    fuzz()
    print(dict(statuses))
    assert {200, 422} <= statuses.keys() if method == "post" else statuses[404]


def test_the_schema_has_every_option_of_the_requests(api):
    document = api.get("/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    for path, kind in (GENERATIONS, Request), (REFINEMENTS, Request), (EDITS, InpaintRequest):
        (body,) = document["paths"][path]["post"]["requestBody"]["content"].values()
        assert kind.model_fields.keys() - body["schema"]["properties"].keys() <= {
            "width",
            "height",
            *(("boxes", "mask_area") if path == GENERATIONS else ()),
        }


def test_every_field_of_every_body_and_answer_is_explained(api):
    def unexplained(node):
        for name, field in node.get("properties", {}).items():
            if not field.get("description"):
                yield name
        for child in node.values():
            if isinstance(child, dict):
                yield from unexplained(child)

    assert list(unexplained(api.get("/openapi.json").json())) == []


@pytest.mark.parametrize("path", [GENERATIONS, EDITS, REFINEMENTS])
def test_the_documented_defaults_are_those_that_run(api, photo, path):
    (body,) = api.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]["content"].values()
    given = {"prompt": "", "steps": 2, "boxes": "0,0,50,50"}
    response = api.generate(rounds=None) if path == GENERATIONS else api.upload(path, image=photo, **given)
    ran = read_settings(image_of(response).fp).request.model_dump(mode="json")
    fields = body["schema"]["properties"]
    defaults = {
        name: fields[name]["default"]
        for name in fields.keys() & ran.keys() - given.keys()
        if fields[name].get("default") is not None
    }
    assert len(defaults) >= 5 and defaults == {name: ran[name] for name in defaults}


def test_a_refinement_is_documented_with_only_what_it_does(api, photo):
    paths = api.get("/openapi.json").json()["paths"]
    refining, editing = (
        paths[path]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
        for path in (REFINEMENTS, EDITS)
    )
    assert "sag" not in json.dumps(refining).lower()
    assert all(
        "By default the transparent part" in each["mask_area"]["description"] for each in (refining, editing)
    )

    def refined(**fields):
        options = {"image": photo, "boxes": "0,0,50,50", "seed": 0, "rounds": 1, "candidates": 1}
        return image_of(api.upload(REFINEMENTS, **options, **fields)).tobytes()

    samplers = refining["sampler"]["enum"]
    assert len({refined(), *(refined(sampler=name) for name in samplers)}) == 1 + len(samplers)
