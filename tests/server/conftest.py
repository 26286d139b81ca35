from contextlib import ExitStack

import pytest
from PIL import Image, ImageDraw

from hoifast.server import Limits, create_app
from tests.server.support import Gate, running
from tests.support.pipelines import load


@pytest.fixture(scope="session")
def gate():
    return Gate()


@pytest.fixture(scope="session")
def mini(gate):
    with load("mini", detector=gate) as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def api(mini):
    """A client of a server with the defaults."""
    with running(create_app(mini)) as client:
        yield client


@pytest.fixture
def serve(api, mini, monkeypatch):
    """Starts another server on the same pipeline, which `api` has warmed up."""
    monkeypatch.setattr(mini, "warmup", lambda *_, **__: None)

    def start(api_key=None, tasks=(), **limits):
        app = create_app(mini, api_key=api_key, tasks=tasks, limits=Limits(**limits))
        return stack.enter_context(running(app, api_key))

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def photo():
    """160×120, and nowhere flat."""
    ramp = Image.linear_gradient("L")
    return Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).resize((160, 120))


@pytest.fixture(scope="session")
def mask(photo):
    """White in the box (40, 30, 100, 90)."""
    mask = Image.new("L", photo.size)
    ImageDraw.Draw(mask).rectangle((40, 30, 99, 89), fill=255)
    return mask
