"""The examples, as they stand, on `mini`."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from PIL import Image

from tests.server.support import (
    EDITS,
    GENERATIONS,
    KEY,
    QUICK,
    REFINEMENTS,
    Client,
    decoded,
    events_of,
    eventually,
    image_of,
    refusal,
    running,
)
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT
from tests.support.ray import local_cluster  # noqa: F401

OPTIONS = {"steps": 2, "rounds": 0, "seed": 1}


def generated(client):
    return decoded(client.openai.images.generate(prompt=PROMPT, extra_body=OPTIONS).data[0].b64_json)


def test_the_fastapi_example_serves_pictures(mini, monkeypatch):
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
def test_ray_replicas_serve_mixed_requests_and_none_hangs_when_one_is_killed(mini, photo, mask, monkeypatch):
    import ray
    from ray import serve

    from examples.ray_serve import build

    monkeypatch.setenv("HOIFAST_API_KEY", KEY)  # after the cluster's start, so its workers do not inherit it
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build({"model": "mini", "replicas": "2", "gpus": "0"}))
        replicas = [
            each for each in ray.util.list_named_actors(all_namespaces=True) if "REPLICA" in each["name"]
        ]
        assert len(replicas) == 2
        with Client(f"http://127.0.0.1:{port}", KEY) as client, ThreadPoolExecutor(12) as threads:
            drawn = mini.generate(PROMPT, **OPTIONS).image
            mixed = 3 * [
                (lambda: generated(client), drawn),
                (
                    lambda: image_of(client.upload(EDITS, image=photo, mask=mask, seed=1)),
                    mini.inpaint(photo, PROMPT, mask=mask, steps=2, seed=1).image,
                ),
                (lambda: image_of(client.upload(REFINEMENTS, image=photo)), photo),  # no one is in it
            ]
            assert max(threads.map(lambda case: pixel_gap(case[0](), case[1]), mixed)) <= 1
            refusal(client.generate(steps=0), 422)
            refusal(client.get("/v1/models", headers={"Authorization": ""}), 401)

            # Ray gives each request to the replica that has fewer.
            long = QUICK | {"steps": 100, "stream": True}
            streams = [
                client.send(client.build_request("POST", GENERATIONS, json=long), stream=True)
                for _ in range(4)
            ]
            ray.kill(ray.get_actor(**replicas[0]))
            assert set(threads.map(ends_with_an_image, streams)) == {True, False}
            eventually(lambda: client.generate().is_success)
    finally:
        serve.shutdown()


def ends_with_an_image(stream):
    """One that hangs raises a timeout."""
    try:
        return any("b64_json" in event for event in events_of(stream))
    except httpx2.RemoteProtocolError:
        return False
