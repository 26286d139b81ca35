import hashlib
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hoifast.errors import HoifastError
from hoifast.perception.maskrcnn import fetch_weights
from hoifast.perception.parts import Part
from hoifast.perception.pose import fetch_model

MODEL = bytes(range(256)) * 40


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("2023/rtmpose_onnx/deploy.json", "{}")
        archive.writestr(f"2023/rtmpose_onnx/{name}", MODEL)
    return buffer.getvalue()


ARCHIVE = zipped("end2end.onnx")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, length = self.server.replies.pop(0)
        self.send_response(status)
        if length:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Gives each of its `replies` once: (status, body, declared length)."""
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch_body_model(url):
    return fetch_model(Part(17, url, "--pose-model"))


def test_the_pose_model_is_fetched_once_however_many_ask(server, tmp_path):
    server.replies = [(200, ARCHIVE, len(ARCHIVE))] * 4
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(fetch_body_model, [f"{server.url}/body.zip"] * 4))
    assert path == tmp_path / "pose" / "body.onnx"
    assert path.read_bytes() == MODEL
    assert len(server.replies) == 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, ARCHIVE[:100], len(ARCHIVE)), "IncompleteRead"),
        ((200, ARCHIVE[:100], None), "damaged"),
        ((200, zipped("other.onnx"), None), "no end2end.onnx"),
        ((404, b"", None), "404"),
    ],
)
def test_a_failed_download_leaves_nothing_and_the_next_recovers(server, tmp_path, reply, cause):
    server.replies = [reply, (200, ARCHIVE, len(ARCHIVE))]
    with pytest.raises(HoifastError, match=rf"^.*{cause}.*--pose-model FILE\.$"):
        fetch_body_model(f"{server.url}/body.zip")
    assert {path.suffix for path in (tmp_path / "pose").iterdir()} <= {".lock"}
    assert fetch_body_model(f"{server.url}/body.zip").read_bytes() == MODEL


def test_detector_weights_are_checked_and_kept_where_torchvision_looks(server, tmp_path, capfd):
    name = f"maskrcnn-{hashlib.sha256(MODEL).hexdigest()[:8]}.pth"
    server.replies = [(200, MODEL[:-1], None), (200, MODEL, None)]
    with pytest.raises(HoifastError, match=r"checksum.*--detector FILE"):
        fetch_weights(f"{server.url}/{name}")
    assert fetch_weights(f"{server.url}/{name}") == tmp_path / "hub" / "checkpoints" / name
    assert (tmp_path / "hub" / "checkpoints" / name).read_bytes() == MODEL
    assert capfd.readouterr() == ("", "")
