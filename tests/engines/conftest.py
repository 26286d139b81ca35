import logging
import shutil
from hashlib import sha256

import pytest

from hoifast_engines.backends import compiled
from hoifast_engines.backends.trt import library
from hoifast_engines.digests import digest_of
from hoifast_engines.errors import EngineError
from tests.engines.toys import SMALL_UNET, SMALL_VAE
from tests.support.checkpoints import TINY, random_pipeline
from tests.support.compare import DEVICE


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "engines"


@pytest.fixture
def needs_tensorrt():
    try:
        library.for_device(DEVICE)
    except EngineError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Every kind of layer, but few of each, because the exporter's time goes by the layer. For 16×16 px."""
    folder = tmp_path_factory.mktemp("small")
    random_pipeline(TINY | {"unet": SMALL_UNET, "vae": SMALL_VAE}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    return tmp_path_factory.mktemp("exported")


@pytest.fixture
def exports(exported, monkeypatch):
    """The name of each network that the test exports. The same weights are really exported only once."""
    names, export = [], compiled.export

    def once(network, spec, examples, path):
        names.append(spec.name)
        monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # pytest's make it trace
        content = [sha256(buffer.numpy().tobytes()).hexdigest() for buffer in network.buffers()]
        folder = exported / digest_of([spec.name, str(spec.dtype), spec.shapes(examples, 1, 1), content])
        if not (folder / path.name).exists():
            folder.mkdir(exist_ok=True)
            export(network, spec, examples, folder / path.name)
        shutil.copytree(folder, path.parent, dirs_exist_ok=True)

    monkeypatch.setattr(compiled, "export", once)
    return names
