import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.support.checkpoints import random_pipeline, random_xl_pipeline

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture(scope="session")
def original():
    """The pipeline that `folder` holds. Tests leave it unchanged."""
    return random_pipeline(safety="passes")


@pytest.fixture(scope="session")
def saved_original(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    original.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved_original, tmp_path):
    """A copy for the test to change."""
    return shutil.copytree(saved_original, tmp_path / "model")


@pytest.fixture(scope="session")
def xl():
    return random_xl_pipeline()


@pytest.fixture(scope="session")
def xl_folder(xl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xl")
    xl.save_pretrained(folder)
    return folder


class Hub(ThreadingHTTPServer):
    """Serves folders as the Hugging Face hub serves models."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.models = {}  # name: the folder of its newest commit
        self.commit = COMMIT
        self.history = {}  # earlier commit: folder
        self.requests = []
        self.downloads = []
        self.corrupted = []  # files, once for each download that is to arrive damaged
        self.failures = {}  # the end of a request's path: (status, the hub's error code)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        path = self.path.partition("?")[0]
        for ending, (status, code) in hub.failures.items():
            if re.sub(r"/revision/\w+$", "", path).endswith(ending):
                return self.reply(status, b"", {"X-Error-Code": code})
        match = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/(\w+)(?:/(.+))?)?", path
        )
        if not match or match[1] not in hub.models:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        commit, file = hub.commit if match[2] in (None, "main") else match[2], match[3]
        folder = hub.models[match[1]] if commit == hub.commit else hub.history.get(commit)
        if folder is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if file is None:
            files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
            return self.reply(
                200, json.dumps({"id": match[1], "sha": commit, "siblings": files}).encode(), {}
            )
        if not (folder / file).is_file():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(file)
        content = (folder / file).read_bytes()
        tag = hashlib.sha256(content).hexdigest()
        if file.endswith(".json"):  # git keeps the small files
            tag = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        if self.command == "GET" and file in hub.corrupted:
            hub.corrupted.remove(file)
            content = content[:-1] + bytes([content[-1] ^ 42])
        return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": tag})

    do_HEAD = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
