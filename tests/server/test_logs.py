"""One line a request, under its id."""

import json
import logging

import pytest

from hoifast.server import create_app
from hoifast.server.monitoring import JsonFormatter
from tests.server.support import EDITS, GENERATIONS, QUICK, events_of, eventually, running

SECRET = "a person holding a zebu"


@pytest.fixture
def logged(caplog):
    """The record of a response. It is written after the last byte is sent."""
    caplog.set_level(logging.INFO, "hoifast")

    def record_of(response):
        def found():
            wanted = response.headers["X-Request-ID"]
            return [each for each in caplog.records if getattr(each, "request", {}).get("id") == wanted]

        eventually(found)
        (record,) = found()
        return record

    return record_of


def test_a_request_has_one_line_with_its_id_duration_and_seed(api, logged):
    response = api.post(
        GENERATIONS, json=QUICK | {"seed": 7, "n": 2}, headers={"X-Request-ID": "from-a-proxy"}
    )
    record = logged(response)
    entry = json.loads(JsonFormatter().format(record))
    assert entry.pop("time") and (seconds := entry.pop("seconds")) > 0
    fields = {
        "id": "from-a-proxy",
        "method": "POST",
        "path": GENERATIONS,
        "status": 200,
        "seed": 7,
        "images": 2,
    }
    assert entry == {"level": "INFO", "message": "request", **fields}
    assert record.getMessage() == (
        f"id=from-a-proxy method=POST path={GENERATIONS} status=200 seconds={seconds} seed=7 images=2"
    )


def test_probes_are_not_logged(api, logged, caplog):
    probes = {api.get(path).headers["X-Request-ID"] for path in ("/health", "/ready", "/metrics")}
    logged(api.get("/v1/models"))
    assert len(probes) == 3 and not any(each in caplog.text for each in probes)


def test_what_a_client_sends_stays_on_one_line(api, logged):
    record = logged(api.get("/a%0Ab", headers={"X-Request-ID": "two words"}))
    assert (record.levelname, record.request["error"]) == ("WARNING", "not_found")
    assert "two words" not in record.getMessage() and 'path="/a\\nb"' in record.getMessage()


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_logged_once_with_its_cause(api, gate, logged, monkeypatch, caplog, stream):
    monkeypatch.setattr(type(gate), "__call__", lambda *_: 1 / 0)
    response = api.generate(rounds=1, seed=3, stream=stream)
    (answer,) = events_of(response) if stream else [response.json()]
    record = logged(response)
    assert answer["error"]["code"] == record.request["error"] == "internal_error"
    assert (record.request["seed"], record.request["cause"]) == (3, "ZeroDivisionError: division by zero")
    assert [each for each in caplog.records if each.levelname == "ERROR"] == [record]
    assert "Traceback" in json.loads(JsonFormatter().format(record))["traceback"]


def test_prompts_are_logged_only_on_request(api, serve, mini, photo, logged, caplog, monkeypatch):
    logged(api.generate(prompt=SECRET))
    assert logged(api.generate(prompt=[SECRET])).request["param"] == "prompt"
    assert logged(api.upload(EDITS, image=photo, boxes="0,0,50,50", object="zebu")).request["status"] == 422
    assert "limit is 100" in logged(api.generate(prompt=SECRET, steps=101)).request["cause"]
    with monkeypatch.context() as patch:
        patch.setattr(mini.models.primary.engine, "decoder", lambda latent: (latent[..., :3] * float("nan"),))
        assert logged(api.generate(prompt=SECRET)).request["error"] == "not_finite"
    assert "zebu" not in caplog.text

    with running(create_app(mini, log_prompts=True)) as client:
        assert logged(client.generate(prompt=SECRET)).request["prompt"] == SECRET
