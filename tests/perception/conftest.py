import pytest

from tests.perception import toys


@pytest.fixture(scope="session")
def pose_file(tmp_path_factory):
    return toys.export(toys.Brightest(), tmp_path_factory.mktemp("pose") / "pose.onnx")


@pytest.fixture(scope="session")
def segmenter_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("segmenter") / "segmenter.onnx"
    return toys.export(toys.NearestColour(), path, size=(128, 128), labels=toys.COLOURS)
