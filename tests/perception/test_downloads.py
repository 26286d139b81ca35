import hashlib
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hoifast.errors import HoifastError
from hoifast.perception import pose
from hoifast.perception.maskrcnn import fetch_weights
from hoifast.perception.parts import Part
from hoifast.perception.pose import fetch_model

MODEL = bytes(range(256)) * 40


def zipped(name, model=MODEL):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("2023/rtmpose_onnx/deploy.json", "{}")
        archive.writestr(f"2023/rtmpose_onnx/{name}", model)
    return buffer.getvalue()


ARCHIVE = zipped("end2end.onnx")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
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
        server.paths = []
        monkeypatch.setattr(pose, "EXPORTS", f"{server.url}/makers")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch_body_model(_=None):
    return fetch_model(Part(17, "pose_model", "body", hashlib.sha256(MODEL).hexdigest()))


def test_the_pose_model_is_fetched_once_however_many_ask(server, tmp_path):
    server.replies = [(200, ARCHIVE, len(ARCHIVE))] * 4
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(fetch_body_model, range(4)))
    assert path == tmp_path / "pose" / "body.onnx"
    assert path.read_bytes() == MODEL
    assert len(server.replies) == 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, ARCHIVE[:100], len(ARCHIVE)), "IncompleteRead"),
        ((200, ARCHIVE[:100], None), "damaged"),
        ((200, zipped("other.onnx"), None), "no end2end.onnx"),
        ((200, zipped("end2end.onnx", MODEL[1:]), None), "checksum"),
        ((404, b"", None), "404"),
    ],
)
def test_a_failed_download_leaves_nothing_and_the_next_recovers(server, tmp_path, reply, cause):
    server.replies = [reply, (200, ARCHIVE, len(ARCHIVE))]
    with pytest.raises(HoifastError, match=rf"^.*{cause}.*`pose_model`\.$"):
        fetch_body_model()
    assert {path.suffix for path in (tmp_path / "pose").iterdir()} <= {".lock"}
    assert fetch_body_model().read_bytes() == MODEL


@pytest.mark.parametrize("reply", [(503, b"", None), (200, zipped("end2end.onnx", b"other"), None)])
def test_the_mirror_stands_in_for_the_makers_host(server, monkeypatch, reply):
    monkeypatch.setattr(pose, "hf_hub_url", partial(pose.hf_hub_url, endpoint=server.url))
    monkeypatch.setattr(pose.constants, "HF_HUB_OFFLINE", False)
    server.replies = [reply, (404, b"", None), reply, (200, ARCHIVE, None)]
    with pytest.raises(HoifastError, match=r"/makers/.* or .*Tau-J.*404"):
        fetch_body_model()
    assert fetch_body_model().read_bytes() == MODEL
    assert server.paths[2:] == [
        "/makers/rtmposev1/onnx_sdk/body.zip",
        "/Tau-J/RTMPose/resolve/main/rtmposev1/onnx_sdk/body.zip",
    ]


def test_detector_weights_are_checked_and_kept_where_torchvision_looks(server, tmp_path, capfd):
    name = f"maskrcnn-{hashlib.sha256(MODEL).hexdigest()[:8]}.pth"
    server.replies = [(200, MODEL[:-1], None), (200, MODEL, None)]
    with pytest.raises(HoifastError, match=r"checksum.*`detector`"):
        fetch_weights(f"{server.url}/{name}")
    assert fetch_weights(f"{server.url}/{name}") == tmp_path / "hub" / "checkpoints" / name
    assert (tmp_path / "hub" / "checkpoints" / name).read_bytes() == MODEL
    assert capfd.readouterr() == ("", "")
