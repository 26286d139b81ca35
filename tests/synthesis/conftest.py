import pytest

from tests.synthesis.stand_ins import write_source


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
