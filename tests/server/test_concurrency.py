"""Many clients at once, some of whom leave."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from hoifast.server import answers, bodies, create_app
from tests.server.support import (
    EDITS,
    GENERATIONS,
    PATIENCE,
    QUICK,
    REFINEMENTS,
    eventually,
    image_of,
    refusal,
)
from tests.support.compare import pixel_gap

GUIDED = QUICK | {"rounds": 1}
LONG = QUICK | {"steps": 100, "rounds": 15, "min_gain": -1, "method": "pibg"}


def accepted(client):
    return client.metric("hoifast_images_accepted")


def test_sixteen_mixed_requests_get_what_they_would_get_alone(serve, gate, photo, mask):
    client = serve()
    placed = {"image": photo, "mask": mask, "object": "horse"}
    good = [
        lambda: client.generate(seed=0, steps=3),
        lambda: client.generate(seed=1, steps=4, sampler="euler-a", prompt="a person holding an umbrella"),
        lambda: client.generate(seed=2, steps=3, size="64x96", sampler="dpm++2m"),
        lambda: client.generate(seed=3, steps=3, method="sag"),
        lambda: client.generate(seed=4, steps=3, rounds=2, min_gain=-1, guidance_scale=3),
        lambda: client.generate(seed=5, rounds=1, preset="released"),
        lambda: client.upload(EDITS, seed=6, steps=3, image=photo, mask=mask),
        lambda: client.upload(EDITS, seed=7, steps=4, **placed),
        lambda: client.upload(EDITS, seed=8, steps=3, **placed, object_box="50,50,90,80"),
        lambda: client.upload(REFINEMENTS, seed=9, image=photo, rounds=1),
    ]
    bad = [
        lambda: client.generate(steps=0),
        lambda: client.upload(EDITS, image=photo, mask=mask.resize((10, 50))),
        lambda: client.upload(REFINEMENTS, image=b"no picture"),
    ]
    alone = [image_of(send()) for send in good]

    with ThreadPoolExecutor(16) as threads, ExitStack() as leavers:
        with gate.shut():  # so that all of them are in the server before any is done
            opener = threads.submit(client.generate, rounds=1)
            assert gate.reached.wait(PATIENCE)
            streams = [
                leavers.enter_context(client.by_hand(LONG | {"stream": on, "progress": on}))
                for on in (0, 1, 1)
            ]
            eventually(lambda: accepted(client) == 4)
            together = [threads.submit(send) for send in good]
            for response in threads.map(lambda send: send(), bad):
                refusal(response, 422)
            eventually(lambda: accepted(client) == 14)
        with streams[1].makefile("rb") as lines:
            assert any(b'"step":1,' in line for line in lines)  # they leave in mid-run
        leavers.close()
        for future, expected in zip(together, alone, strict=True):
            assert pixel_gap(image_of(future.result()), expected) <= 1
        assert opener.result().is_success

    eventually(lambda: accepted(client) == client.metric("hoifast_images_running") == 0)
    assert client.metric("hoifast_images_total", outcome="cancelled") == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_it(
    serve, mini, gate, monkeypatch, stream
):
    client, futures, submit = serve(max_queue=3), [], mini.submit_many
    monkeypatch.setattr(mini, "submit_many", lambda *a, **k: futures.extend(made := submit(*a, **k)) or made)
    assert "limit is 3" in refusal(client.generate(n=4), 422)
    with gate.shut():
        with client.by_hand(GUIDED | {"n": 2, "stream": stream}):
            assert gate.reached.wait(PATIENCE)
            full = client.generate(n=2)
            refusal(full, 429)
            assert full.headers["Retry-After"]
            assert accepted(client) == 2
        eventually(lambda: accepted(client) == 0)
        assert [future.cancelled() for future in futures] == [True, True]
    assert client.generate(n=3).is_success


def test_photos_count_against_the_queue_by_their_pixels(serve, gate, photo, mask):
    client = serve(max_queue_pixels=4 * photo.width * photo.height)
    assert "have 96,000 pixels" in refusal(client.upload(EDITS, image=photo, mask=mask, n=4), 422)
    assert "have 96,000 pixels" in refusal(client.upload(REFINEMENTS, image=photo, rounds=4), 422)
    with ThreadPoolExecutor() as threads:
        with gate.shut():
            first = threads.submit(client.upload, REFINEMENTS, image=photo, rounds=2)
            assert gate.reached.wait(PATIENCE)
            assert "no room" in refusal(client.upload(EDITS, image=photo, mask=mask), 429)
            small = threads.submit(client.upload, EDITS, image=photo.reduce(2), mask=mask)
            eventually(lambda: client.metric("hoifast_images_waiting") == 1)
        assert first.result().is_success and small.result().is_success
    eventually(lambda: accepted(client) == 0)
    assert client.upload(EDITS, image=photo, mask=mask, n=3).is_success


def test_uploads_count_against_the_queue(serve):
    client = serve(max_queue=1)
    with client.by_hand(b"{", content_length=100):
        eventually(lambda: accepted(client) == 1)
        refusal(client.generate(), 429)
    eventually(lambda: client.metric("hoifast_requests_total", status="499") == 1)
    assert client.generate().is_success


def test_a_client_that_reads_nothing_loses_its_place(serve, mini, gate, monkeypatch):
    monkeypatch.setattr("hoifast.server.replies.STALL_SECONDS", 0.01)
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": GENERATIONS, "query_string": b"", "headers": headers}
    app, messages = create_app(mini, trust_callers=True), asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": json.dumps(LONG | {"stream": True}).encode()})

    with gate.shut():
        asyncio.run(asyncio.wait_for(app(scope, messages.get, lambda _: asyncio.Event().wait()), PATIENCE))
        assert (mini.activity().running, mini.activity().waiting) == (0, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_keeps_its_place_until_the_client_leaves(serve, monkeypatch, stream):
    client = serve()
    monkeypatch.setattr(answers, "_base64", lambda _: "A" * 30_000_000)  # more than the kernel's buffers
    with client.by_hand(QUICK | {"stream": stream}) as connection, connection.makefile("rb") as answer:
        assert b"AAAA" in answer.read(2000)
        assert accepted(client) == 1
    eventually(lambda: accepted(client) == 0)


def test_a_quiet_stream_is_kept_alive(api, gate, monkeypatch):
    monkeypatch.setattr("hoifast.server.exchange.QUIET_SECONDS", 0.01)
    with gate.shut(), api.stream("POST", GENERATIONS, json=GUIDED | {"stream": True}) as response:
        assert next(response.iter_lines()) == ": waiting"


@pytest.mark.parametrize(("own", "servers"), [(None, 0.01), (0.01, 600), (600, 0.01)])
def test_a_request_past_the_earlier_of_two_deadlines_gets_504(serve, photo, own, servers):
    client = serve(timeout=servers)
    assert "not done in time" in refusal(client.post(GENERATIONS, json=LONG | {"timeout": own}), 504)
    refusal(client.upload(EDITS, image=photo, steps=100, timeout=own or 1), 504)
    assert client.metric("hoifast_images_total", outcome="done") == 0


@pytest.mark.parametrize(("module", "name"), [(bodies, "read_photo"), (answers, "_base64")])
def test_pictures_are_decoded_and_encoded_off_the_event_loop(api, photo, mask, monkeypatch, module, name):
    work, probes = getattr(module, name), []

    def probing(*arguments, **options):
        probes.append(threading.current_thread().name.startswith("hoifast-pictures") and api.get("/health"))
        return work(*arguments, **options)

    monkeypatch.setattr(module, name, probing)
    image_of(api.upload(EDITS, image=photo, mask=mask))
    assert [probe.status_code for probe in probes] == [200]
