"""`hoifast serve` as the Dockerfile starts it: from the environment, on the folder that `fetch` filled."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from click.testing import CliRunner

from hoifast import read_settings
from hoifast.cli import main
from hoifast.loading.bundle import MINI
from hoifast.server import running
from tests.loading.conftest import COMMIT, folder, hub, original, saved_original  # noqa: F401
from tests.loading.test_fetch import NAME, published  # noqa: F401
from tests.server.support import EDITS, KEY, REFINEMENTS, Client, eventually, image_of

DOCKERFILE = Path(__file__).parents[2] / "Dockerfile"


def test_a_server_starts_offline_from_the_fetched_folder(request, tmp_path, monkeypatch, photo):
    stand_in = request.getfixturevalue("hub")
    image = dict(re.findall(r"(HOIFAST_\w+)=(\S+)", DOCKERFILE.read_text()))
    assert image.keys() - {option.envvar for option in main.commands["serve"].params} == {
        "HOIFAST_MODELS",
        "HOIFAST_CACHE",
    }
    env = image | {
        "HOIFAST_MODELS": str(tmp_path / "models"),
        "HOIFAST_CACHE": str(tmp_path / "cache"),
        "HOIFAST_HOST": "127.0.0.1",
        "HOIFAST_API_KEY": KEY,
        "HOIFAST_MODEL": NAME,
        "HOIFAST_DETECTOR": str(MINI / "segmenter.onnx"),
        "HOIFAST_DEVICE": "cpu",
    }
    assert CliRunner().invoke(main, ["fetch"], env=env).exit_code == 0
    stand_in.requests.clear()
    listener = running.listen("127.0.0.1", 0, has_key=True)
    monkeypatch.setattr(running, "listen", lambda *_, **__: listener)

    def use():
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}", KEY) as client:
            eventually(lambda: client.get("/ready").is_success)
            try:
                return client.generate(rounds=1), *(
                    client.upload(path, image=photo) for path in (EDITS, REFINEMENTS)
                )
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as thread:
        user = thread.submit(use)
        served = CliRunner().invoke(main, ["serve"], env=env)
        assert served.exit_code == 0, served.output
        assert [read_settings(image_of(each)).origin.revision for each in user.result()] == [COMMIT] * 3
    assert not stand_in.requests
