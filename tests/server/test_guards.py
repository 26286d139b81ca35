"""Who is answered, and how much may be asked."""

import json
import socket
import struct
import zlib
from contextlib import ExitStack

import openai
import pytest
from PIL import Image
from starlette.testclient import TestClient

from hoifast import HoifastError, InputError
from hoifast.errors import NotFinite
from hoifast.imaging.edit import NO_OBJECT
from hoifast.server import Limits, create_app
from tests.server.support import (
    EDITS,
    GENERATIONS,
    KEY,
    PATIENCE,
    QUICK,
    REFINEMENTS,
    Client,
    as_file,
    events_of,
    eventually,
    refusal,
    status_of,
)

JSON = {"Content-Type": "application/json"}


def test_the_key_guards_everything_but_the_probes_and_pages(serve):
    owner = serve(KEY)
    assert owner.generate().status_code == 200
    paths = owner.get("/openapi.json").json()["paths"]
    for key in None, KEY[:-1], KEY + "x":
        with Client(owner.url, key) as other:
            answered = {
                path for path, (method,) in paths.items() if other.request(method, path).status_code != 401
            }
            assert answered == {"/health", "/ready"}
            with pytest.raises(openai.AuthenticationError):
                other.openai.models.list()
    refusal(owner.get("/v1/models", headers={"Authorization": "Bearer é".encode()}), 401)


def test_a_body_is_not_read_before_the_key_is_checked(serve):
    with serve(KEY).by_hand(b"", content_length=1000) as connection:
        assert status_of(connection) == 401


@pytest.mark.parametrize("key", ["", "short", "sixteen letters and spaces", "é" * 20])
def test_weak_keys_are_refused(mini, key):
    with pytest.raises(InputError, match="16 or more"):
        create_app(mini, api_key=key)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}, 403),
        ({"Host": "127.0.0.1.invalid"}, 403),
        ({"Origin": "https://other.invalid"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
        ({"X-Forwarded-For": "192.0.2.1, 127.0.0.2"}, 403),
        ({"X-Forwarded-For": "::1, 127.0.0.1:5000", "X-Forwarded-Proto": "https", "Via": "1.1 a"}, 200),
        ({"X-Forwarded-Host": "images.invalid"}, 403),
        ({"X-Real-IP": "192.0.2.1"}, 403),
        ({"X-Real-IP": "::1:1"}, 403),
        ({"CF-Connecting-IP": "2001:db8::1"}, 403),
        ({"X-Envoy-External-Address": "192.0.2.1"}, 403),
        ({"Forwarded": 'for="[::1]:5000";proto=http;host=localhost:8000'}, 200),
        ({"Forwarded": "for=127.0.0.1, For=192.0.2.1"}, 403),
        ({"Forwarded": "for=unknown"}, 403),
        ({"Via": "1.1 proxy.invalid"}, 403),
    ],
    ids=str,
)
def test_without_a_key_other_sites_are_not_answered(api, headers, status):
    assert api.get("/v1/models", headers=headers).status_code == status
    assert api.post(GENERATIONS, json={}, headers=headers).status_code == (422 if status == 200 else status)


def test_an_embedded_app_without_a_key_answers_only_this_machine(serve, mini):
    def status(peer, **options):  # in process: the peer is only a label
        client = TestClient(create_app(mini, **options), "http://localhost", client=(peer, 1))
        return client.get("/v1/models").status_code

    assert status("192.0.2.1") == 403
    assert status("::ffff:127.0.0.1") == status("192.0.2.1", trust_callers=True) == 200
    assert status("192.0.2.1", api_key=KEY, trust_callers=True) == 401


def test_no_request_names_a_path_or_a_url(api, photo, tmp_path):
    photo.save(path := tmp_path / "photo.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png"
        for name in str(path), url:
            for field in "image", "mask", "object_mask":
                response = api.upload(EDITS, **{"image": photo, "mask": photo, field: name})
                assert "no path and fetches no URL" in refusal(response, 422)
            for field in "loras", "adapter", "detector", "mask", "self":
                assert "no field" in refusal(api.generate(**{field: name}), 422)
            refusal(api.generate(model=name), 404)
            refusal(api.post(EDITS, json={"prompt": "", "images": [{"image_url": name}]}), 415)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"steps": 101}, "limit is 100"),
        ({"size": "2048x1024"}, "limit is 1,572,864"),
        ({"size": "100x100"}, "multiple of 8"),
        ({"n": 10, "steps": 100, "rounds": 6, "method": "pibg"}, "13,140 plain steps"),
        ({"size": "520x512", "steps": 100, "rounds": 4, "method": "pibg"}, "14,788 plain steps"),
        ({"n": 2, "rounds": 4, "method": "resample", "candidates": 16}, "14,344 plain steps"),
        ({"steps": 100, "rounds": 7, "method": "pibg", "inversion": "null-text"}, "13,416 plain steps"),
        ({"prompt": "a" * 10_001}, "limit is 10,000"),
        ({"guidance": {"parts": ["hands"]}}, "without the pose model for hands"),
        ({"size": "512"}, "WIDTHxHEIGHT"),
        ({"prompt": None}, "`prompt` is needed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_over_a_limit_is_refused(api, fields, cause):
    assert cause in refusal(api.generate(**fields), 422)
    assert cause in refusal(api.generate(**fields, stream=True), 422)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"\\ud800": 1}', b"\xff"]
)
def test_bad_json_is_refused(api, body):
    refusal(api.post(GENERATIONS, content=body, headers=JSON), 422)


def test_a_large_body_is_refused_before_its_end(serve, photo):
    client = serve(max_upload_mb=0.001)
    assert "0.001 MB" in refusal(client.upload(EDITS, image=photo), 413)
    with client.by_hand(b"", content_length=10**6 + 1) as declared:
        assert status_of(declared) == 413
    endless = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
    with client.by_hand(16 * endless, content_length=None, transfer_encoding="chunked") as chunked:
        assert status_of(chunked) == 413
    assert client.post(GENERATIONS, content=iter([json.dumps(QUICK).encode()]), headers=JSON).is_success


def test_a_form_holds_the_most_boxes_and_little_text(api, photo):
    def edit(boxes):
        return api.upload(EDITS, image=photo, boxes=boxes)

    assert edit([0, 0, 50, 50] * 256).is_success
    assert "not 257" in refusal(edit("0,0,9,9," * 100_000), 422)  # the others were never parsed
    assert "the text is over" in refusal(edit(["0,0,9,9," * 100_000] * 2), 413)


def test_a_stalled_upload_loses_its_place(api, monkeypatch):
    monkeypatch.setattr("hoifast.server.reading.UPLOAD_SECONDS", 0.01)
    with api.by_hand(b"{", content_length=100) as connection:
        assert status_of(connection) == 408


@pytest.mark.parametrize(
    "first", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"], ids=["new", "reused"]
)
@pytest.mark.parametrize("piece", [b"a", b"a" * 10_000], ids=["slow", "large"])
def test_headers_that_never_end_lose_their_connection(api, monkeypatch, first, piece):
    monkeypatch.setattr("hoifast.server.running.HEADER_SECONDS", 0.2 if piece == b"a" else 1000)
    with socket.create_connection((api.base_url.host, api.base_url.port), PATIENCE) as connection:
        connection.sendall(first + b"GET /health HTTP/1.1\r\nX-Long: ")
        with pytest.raises(ConnectionError):
            eventually(lambda: connection.sendall(piece))


def test_the_time_for_headers_does_not_cut_an_answer_short(api, gate, monkeypatch):
    monkeypatch.setattr("hoifast.server.running.HEADER_SECONDS", 0.5)
    with ExitStack() as stack:
        with gate.shut():
            waiting = stack.enter_context(api.by_hand(QUICK | {"rounds": 1}))
            assert gate.reached.wait(PATIENCE)
            with socket.create_connection(waiting.getpeername(), PATIENCE) as silent:
                assert silent.recv(1) == b""  # so the limit has passed for the earlier one too
        assert status_of(waiting) == 200


@pytest.mark.parametrize("side", [6000, 60_000])
@pytest.mark.parametrize("field", ["image", "mask"])
def test_a_huge_picture_is_refused_by_its_header(api, photo, side, field):
    """Its pixels are missing, so decoding it would give another message."""
    _, small = as_file(Image.new("RGBA", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    assert "25 megapixels" in refusal(api.upload(EDITS, **{"image": photo, field: huge}), 422)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP"])
def test_a_cut_off_picture_is_refused(api, photo, format):
    _, whole = as_file(photo, format)
    for length in 0, 12, 40, len(whole) // 2:
        assert "the image" in refusal(api.upload(REFINEMENTS, image=whole[:length]), 422)


def test_an_engine_that_builds_graphs_serves_only_warm_sizes(api, mini, monkeypatch):
    monkeypatch.setattr(mini.models.primary.engine.backend, "compiles", True)
    monkeypatch.setattr(mini.models.primary, "photo_sizes", [(128, 128)])
    assert "use 128x128" in refusal(api.generate(size="64x64"), 422)
    assert api.generate(size="128x128").is_success
    assert api.generate(size="1536x1024").json()["data"][0]["sampled_size"] == "128x128"


def test_the_size_of_auto_is_always_warmed(mini, monkeypatch):
    warmed = []
    monkeypatch.setattr(mini, "warmup", lambda sizes, **_: warmed.extend(sizes))
    create_app(mini, sizes=[(64, 96)])
    assert warmed == [(128, 128), (64, 96)]


def test_a_task_that_is_not_offered(serve, photo):
    with pytest.raises(InputError, match="cannot train"):
        serve(tasks=["train"])
    assert "'inpaint'" in refusal(serve(tasks=["generate"]).upload(EDITS, image=photo), 404)


@pytest.mark.parametrize("kind", [HoifastError, RuntimeError])
def test_a_failure_goes_to_the_log_and_not_to_the_client(api, gate, monkeypatch, caplog, kind):
    def fail(*_):
        raise kind("/srv/models/secret is damaged")

    with monkeypatch.context() as patch:
        patch.setattr(type(gate), "__call__", fail)
        assert "secret" not in refusal(api.generate(rounds=1), 500)
        (event,) = events_of(api.generate(rounds=1, stream=True))
    assert event["error"]["code"] == "internal_error"
    assert "/srv/models/secret" in caplog.text
    assert api.generate(rounds=1).is_success


def test_settings_that_overflow_are_the_clients_fault(api, monkeypatch):
    def overflow(*_):
        raise NotFinite("NaN")

    monkeypatch.setattr("hoifast.sampling.model.Model.decode", overflow)
    assert "milder scales" in refusal(api.generate(), 422)


def test_notes_from_loading_go_to_the_log_and_to_no_client(serve, mini, photo, monkeypatch, caplog):
    drawn = []
    monkeypatch.setattr(mini.models.for_task("inpaint"), "notes", ["C:\\My engines is full."])
    monkeypatch.setattr(
        "hoifast.explain.inpainting.explain_inpainting", lambda *given: drawn.extend(given[-1]) or photo
    )
    response = serve().upload(EDITS, image=photo, boxes="0,0,50,50", explain=True)
    assert response.json()["data"][0]["warnings"] == drawn == [NO_OBJECT]
    assert "My engines" in caplog.text


def test_a_message_keeps_what_the_client_wrote(api):
    assert refusal(api.generate(sampler="--mask /a/b/c"), 422).endswith("not '--mask /a/b/c'")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"steps": 0}, "steps"),
        ({"steps": 101}, "steps"),
        ({"resample_steps": 101}, "resample_steps"),
        ({"size": "100x64"}, "size"),
        ({"guidance": {"blur_size": 4}}, "guidance.blur_size"),
    ],
    ids=str,
)
def test_a_refusal_names_the_field_as_clients_know_it(api, fields, param):
    error = api.generate(**fields).json()["error"]
    assert error["param"] == param and error["message"].startswith(f"`{param}` ")


def test_the_preview_is_guarded_as_uploads_are(serve, photo):
    owner = serve(KEY, max_photo_pixels=100)
    with Client(owner.url) as other:
        refusal(other.upload("/preview", image=photo), 401)
    assert "over the limit" in refusal(owner.upload("/preview", image=photo), 422)


def test_clients_cannot_add_metric_series(serve):
    client = serve()
    for name in "abc":
        refusal(client.get(f"/{name}"), 404)
        refusal(client.get(f"/v1/models/{name}"), 404)
    client.generate(n=2)
    assert client.metric("hoifast_requests_total", route="other", status="404") == 3
    assert client.metric("hoifast_requests_total", route="/v1/models/{name:path}") == 3
    assert client.metric("hoifast_request_seconds_count", route=GENERATIONS) == 1
    assert client.metric("hoifast_images_total", task="generate", outcome="done") == 2


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
def test_limits_are_positive(value):
    with pytest.raises(InputError, match="timeout"):
        Limits(timeout=value)
