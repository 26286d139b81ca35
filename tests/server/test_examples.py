"""The examples, as they stand, on `mini`."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.server.support import KEY, Client, decoded, refusal, running
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT
from tests.support.ray import local_cluster  # noqa: F401

OPTIONS = {"steps": 2, "rounds": 0, "seed": 1}


def generated(client):
    return decoded(client.openai.images.generate(prompt=PROMPT, extra_body=OPTIONS).data[0].b64_json)


def test_inside_a_fastapi_app(mini, monkeypatch):
    from examples.fastapi_app import app

    monkeypatch.setenv("MODEL", "mini")
    monkeypatch.setenv("HOIFAST_API_KEY", KEY)
    with running(app) as host, Client(f"{host.url}/images", KEY) as mounted:
        shot = host.post("/product-shot", json={"name": "sports ball"})
        assert "holding a sports ball" in Image.open(io.BytesIO(shot.content)).info["parameters"]
        assert host.post("/product-shot", json={"name": "a" * 10_000}).status_code == 422

        assert pixel_gap(generated(mounted), mini.generate(PROMPT, **OPTIONS).image) == 0
        assert mounted.metric("hoifast_requests_total", route="/v1/images/generations", status="200") == 1
        assert "<canvas" in host.get("/images", follow_redirects=True).text
        refusal(host.get("/images/v1/models"), 401)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.usefixtures("local_cluster")
def test_as_a_ray_serve_deployment(mini):
    from ray import serve

    from examples.ray_serve import build

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build({"model": "mini", "replicas": "2", "gpus": "0"}))
        (deployment,) = serve.status().applications["default"].deployments.values()
        assert deployment.replica_states == {"RUNNING": 2}
        with Client(f"http://127.0.0.1:{port}") as client, ThreadPoolExecutor(8) as threads:
            expected = mini.generate(PROMPT, **OPTIONS).image
            assert all(pixel_gap(image, expected) <= 1 for image in threads.map(generated, [client] * 8))
            (streamed,) = client.openai.images.generate(prompt=PROMPT, stream=True, extra_body=OPTIONS)
            assert pixel_gap(decoded(streamed.b64_json), expected) <= 1
            refusal(client.generate(steps=0), 422)
    finally:
        serve.shutdown()
