import pytest

from hoifast.evaluation.scoring import evaluate
from tests.evaluation.helpers import broken_limbs, displaced_object, mini, write_clip, write_scenes
from tests.support.browser import page  # noqa: F401
from tools.mini.render.interactions import INTERACTIONS

BALLS = INTERACTIONS[2:4]  # kicking and holding one


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """Twelve rendered scenes of each of two categories."""
    return write_scenes(tmp_path_factory.mktemp("scenes") / "sound", BALLS, range(12))


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def compared(sound, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    real = write_scenes(folder / "real", BALLS, range(100, 124))
    broken = write_scenes(folder / "broken", BALLS, range(12), broken_limbs)
    displaced = write_scenes(folder / "displaced", BALLS, range(12), displaced_object)
    return evaluate([sound, broken, displaced, real], real, models=mini())
