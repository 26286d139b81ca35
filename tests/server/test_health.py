"""The probes fail exactly when no request can succeed any more."""

import pytest
import torch

from hoifast import HoifastError
from hoifast.server import create_app
from tests.server.support import eventually, refusal, running
from tests.support.pipelines import PROMPT, gated, load

STICKY = "CUDA error: an illegal memory access was encountered"


@pytest.fixture
def own():
    """A pipeline that the test may break, and a client of its server."""
    with load("mini") as pipeline, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "warmup", lambda *_, **__: None)
        with running(create_app(pipeline, tasks=["generate"])) as client:
            assert probes(client) == [200, 200]
            yield pipeline, client


def probes(client):
    return [client.get(path).status_code for path in ("/health", "/ready")]


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_sticky_cuda_error_fails_both_probes(own, monkeypatch, caplog):
    pipeline, client = own
    engine = pipeline.models.primary.engine

    def illegal_access(*_):
        """As on a GPU, every later call to the device fails too."""
        monkeypatch.setattr(engine, "sync_previous_step", failing(torch.AcceleratorError(STICKY)))
        raise torch.AcceleratorError(STICKY)

    monkeypatch.setattr(engine, "unet", illegal_access)
    assert client.generate().status_code >= 500
    eventually(lambda: probes(client) == [503, 503])
    assert "must be restarted" in refusal(client.generate(), 503)
    assert client.metric("hoifast_ready") == 0
    assert STICKY in pipeline.fault and STICKY in caplog.text


def test_errors_that_pass_leave_the_probes_alone(own, monkeypatch):
    pipeline, client = own
    engine = pipeline.models.primary.engine
    for error, status, code in (
        (RuntimeError("CUDA error: invalid argument"), 500, "internal_error"),
        (torch.OutOfMemoryError(), 503, "out_of_memory"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(engine, "unet", failing(error))
            response = client.generate()
        assert "batch_size" not in refusal(response, status)
        assert response.json()["error"]["code"] == code
        assert client.generate().is_success
        assert probes(client) == [200, 200]


def test_a_dead_scheduler_fails_its_requests_and_both_probes(own, monkeypatch):
    pipeline, client = own
    with gated(pipeline):
        waiting = pipeline.submit(PROMPT, steps=2)
        monkeypatch.setattr("hoifast.runtime.scheduler.RequestGroup.admit", failing(MemoryError()))
    assert "MemoryError" in str(waiting.exception(60))
    assert probes(client) == [503, 503]
    with pytest.raises(HoifastError, match="restart the process"):
        pipeline.generate(PROMPT)


def test_a_closed_pipeline_fails_both_probes(own):
    pipeline, client = own
    pipeline.close()
    assert probes(client) == [503, 503]
    refusal(client.generate(), 503)
