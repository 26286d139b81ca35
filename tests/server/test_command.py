"""`hoifast serve`: its refusals, its start and its end."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from hoifast.cli import main
from hoifast.server import Limits, running
from tests.server.support import (
    GENERATIONS,
    KEY,
    PATIENCE,
    QUICK,
    Client,
    events_of,
    eventually,
    image_of,
    refusal,
)


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("HOIFAST_API_KEY", raising=False)


def invoke(*arguments, env=None):
    return CliRunner().invoke(
        main, ["serve", "--port", "0", *map(str, arguments)], env=env, catch_exceptions=False
    )


def refused(*arguments, env=None):
    result = invoke(*arguments, env=env)
    assert result.exit_code == 2, result.output
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_other_addresses_need_a_key(host, monkeypatch):
    monkeypatch.delattr(socket, "create_server")  # so nothing listens there, whatever happens
    assert "HOIFAST_API_KEY" in refused("--host", host)


def test_serve_says_why_it_cannot_start(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as taken:
        patch.delattr("hoifast.pipeline.Pipeline.load")
        assert "already in use" in refused("--port", taken.getsockname()[1])
        assert "16 or more" in refused(env={"HOIFAST_API_KEY": ""})
        assert "cannot be read" in refused("--api-key-file", tmp_path / "missing")
        (tmp_path / "key").write_text(KEY, "utf-16")
        assert "save it as UTF-8" in refused("--api-key-file", tmp_path / "key")
        assert "multiple of 8" in refused("--size", "100")
        assert "--max-queue" in refused("--max-queue", 0)
        for sets in ["a.safetensors"], ["ink="], ["ink=a", "--lora-set", "ink=b"]:
            assert "NAME=PATH" in refused("--lora-set", *sets)
    assert "nothing" in refused("--model", tmp_path / "nothing")


def test_every_option_can_come_from_the_environment(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(running, "run", lambda load, *given, **named: calls.append((load(), given, named)))
    monkeypatch.setattr("hoifast.pipeline.Pipeline.load", lambda **options: options)
    env = {
        "HOIFAST_MODEL": "mini",
        "HOIFAST_HOST": "localhost",
        "HOIFAST_PORT": "tcp://192.0.2.1:80",  # Kubernetes' own, and no setting
        "HOIFAST_TASK": "generate,refine",
        "HOIFAST_SIZE": "64x96,96x64",
        "HOIFAST_LORA_SET": "ink=a.safetensors:0.5,/lr=1/b.safetensors,oil=c.safetensors",
        "HOIFAST_MAX_QUEUE": "5",
        "HOIFAST_MAX_STEPS": "5",
        "HOIFAST_SAFETY_CHECKER": "false",
        "HOIFAST_LOG_PROMPTS": "1",
    }
    assert CliRunner().invoke(main, ["serve", "--max-steps", "6"], env=env).exit_code == 0
    ((model, given, named),) = calls
    assert (model["model"], model["safety_checker"]) == ("mini", False)
    assert model["lora_sets"] == {
        "ink": ["a.safetensors:0.5", "/lr=1/b.safetensors"],
        "oil": ["c.safetensors"],
    }
    assert given == ("localhost", 8000, None, Limits(max_queue=5, max_steps=6))
    assert named == {
        "tasks": ("generate", "refine"),
        "sizes": [(64, 96), (96, 64)],
        "parts": (),
        "log_prompts": True,
    }
    assert all(option.envvar for option in main.commands["serve"].params)
    assert "my style.safetensors" in refused(env={"HOIFAST_LORA": f"{tmp_path}/my style.safetensors,other"})


def test_a_failed_pipeline_ends_the_process_with_its_cause(monkeypatch):
    monkeypatch.setattr("hoifast.pipeline.Pipeline.warmup", lambda *_, **__: None)
    monkeypatch.setattr("hoifast.pipeline.Pipeline.fault", "the device is lost")
    monkeypatch.setattr(running, "FAILED_SECONDS", 0)
    result = invoke("--model", "mini", "--task", "generate")
    assert result.exit_code == 1 and "the device is lost" in result.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install "hoifast[serve]"' in invoke().stderr


def test_it_is_ready_only_when_warm_and_a_second_signal_drops_the_work(tmp_path, monkeypatch):
    """The command runs on this thread, which gets the signals, and its user on another."""
    from hoifast import Pipeline

    (tmp_path / "key").write_bytes(f"\ufeff{KEY}\r\n".encode())
    listener, probed, warmup = (
        running.listen("127.0.0.1", 0, has_key=True),
        threading.Event(),
        Pipeline.warmup,
    )
    monkeypatch.setattr(running, "listen", lambda *_, **__: listener)
    monkeypatch.setattr(Pipeline, "warmup", lambda *a, **k: probed.wait(PATIENCE) and warmup(*a, **k))
    client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", KEY)

    def use():
        try:
            early = (
                client.get("/health").json(),
                client.get("/ready").status_code,
                client.generate().status_code,
            )
        finally:
            probed.set()
        eventually(lambda: client.get("/ready").is_success)
        try:
            long = QUICK | {"steps": 100, "rounds": 15, "min_gain": -1, "method": "pibg", "stream": True}
            response = client.send(client.build_request("POST", GENERATIONS, json=long), stream=True)
        finally:
            os.kill(os.getpid(), signal.SIGINT)
        eventually(lambda: client.get("/health").json()["status"] == "draining")
        os.kill(os.getpid(), signal.SIGINT)
        return early, events_of(response)

    with client, ThreadPoolExecutor(1) as thread:
        user = thread.submit(use)
        result = invoke("--model", "mini", "--task", "generate", "--api-key-file", tmp_path / "key")
        early, (last,) = user.result()
    assert early == ({"status": "starting"}, 503, 503)
    assert last["error"]["code"] == "stopping"
    assert result.exit_code == 0
    assert KEY not in result.output


def test_sigterm_drains():
    command = [
        sys.executable,
        "-m",
        "hoifast",
        "serve",
        "--model",
        "mini",
        "--port",
        "0",
        "--task",
        "generate",
        "--log-format=json",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if "Ready" in line)
            with Client(re.search(r"http://127\.0\.0\.1:\d+", ready)[0]) as client:
                image_of(client.generate())
                # The upload's last byte is held back, so the request is under way for as long as needed.
                body = b'{"prompt": "", "steps": 2, "rounds": 0}'
                with client.by_hand(body[:-1], content_length=len(body), connection="close") as under_way:
                    eventually(lambda: client.metric("hoifast_images_accepted") == 1)
                    process.terminate()
                    eventually(lambda: client.get("/ready").status_code == 503)
                    assert "draining" in refusal(client.generate(), 503)
                    under_way.sendall(body[-1:])
                    with under_way.makefile("rb") as answer:
                        assert re.match(
                            rb"HTTP/1.1 200.*b64_json.*]}\r\n0\r\n\r\n$", answer.read(), re.DOTALL
                        )
            assert process.wait(PATIENCE) == 0
            lines = [json.loads(line) for line in process.stderr]
            assert [line["status"] for line in lines if "id" in line] == [200, 503, 200]
            assert not any("traceback" in line for line in lines)
        finally:
            process.kill()
