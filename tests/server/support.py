"""Real servers on free loopback ports, and clients that talk to those alone."""

import base64
import io
import json
import socket
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from hoifast.server.running import listen, serving
from tests.support.pipelines import PROMPT
from tests.support.scenes import FixedDetector, fixed_instances

KEY = "a-key-for-these-tests-only"
GENERATIONS, EDITS, REFINEMENTS = (f"/v1/images/{name}" for name in ("generations", "edits", "refinements"))
QUICK = {"prompt": PROMPT, "steps": 2, "rounds": 0}
PATIENCE = 120


class Client(httpx2.Client):
    def __init__(self, url, key=None, **options):
        self.url, self.key = url, key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, trust_env=False, **{"timeout": PATIENCE} | options)

    @property
    def openai(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0, http_client=self
        )

    def generate(self, /, **fields):
        return self.post(GENERATIONS, json=QUICK | fields)

    def upload(self, path, **fields):
        """Pictures and bytes go as files."""
        fields = {"prompt": PROMPT, "steps": 2} | fields
        files = {
            name: as_file(value) for name, value in fields.items() if isinstance(value, Image.Image | bytes)
        }
        return self.post(path, files=files, data={name: fields[name] for name in fields.keys() - files})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextmanager
    def by_hand(self, body, path=GENERATIONS, **headers):
        """Posts `body` on a bare socket, which is closed after the block. Yields the socket."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"host": "localhost", "content_type": "application/json", "content_length": len(body)}
        lines = [f"{name.replace('_', '-')}: {value}" for name, value in (usual | headers).items() if value]
        with socket.create_connection((self.base_url.host, self.base_url.port), PATIENCE) as connection:
            connection.sendall("\r\n".join([f"POST {path} HTTP/1.1", *lines, "", ""]).encode() + body)
            yield connection


@contextmanager
def running(app, key=None):
    listener = listen("127.0.0.1", 0, has_key=False)
    with listener, serving(app, listener) as url, Client(url, key) as client:
        yield client


class Gate(FixedDetector):
    """While it is shut, the pipeline's worker stops at its next look at an image."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()
        self.open.set()

    def __call__(self, images):
        self.reached.set()
        assert self.open.wait(PATIENCE)
        return super().__call__(images)

    @contextmanager
    def shut(self):
        self.reached.clear()
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()


def let_any_repair_succeed(monkeypatch):
    """From now on, `Gate` finds weak joints only in the first picture, and a change has no price."""
    seen = []

    def detect(_gate, images):
        found = [fixed_instances(*images.shape[-2:]) for _ in images]
        for person, _ in found if seen else ():
            person.joints[person.joints[:, 2] > 0.4, 2] = 0.95
        seen.append(True)
        return found

    monkeypatch.setattr(Gate, "__call__", detect)
    monkeypatch.setattr("hoifast.repairing.pose_critic.CHANGE_PRICE", 0)
    monkeypatch.setattr("hoifast.repairing.guards.SAME_COLOUR", 255)


def eventually(condition):
    """For what another thread or process does without telling anyone."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def status_of(connection):
    with connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def as_file(picture, format="PNG", **options):
    if isinstance(picture, Image.Image):
        picture.save(file := io.BytesIO(), format, **options)
        picture = file.getvalue()
    return "picture.png", picture


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def image_of(response):
    assert response.status_code == 200, response.text
    return decoded(response.json()["data"][0]["b64_json"])


def refusal(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return error["message"]


def events_of(response):
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")]
