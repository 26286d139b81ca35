"""Without a GPU, the CUDA sources and their binding are compiled for the CPU, against a stand-in runtime."""

import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hoifast_kernels import attention_masks, extension
from tests.kernels.cases import drawn
from tests.support.compare import DEVICE

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"


@pytest.fixture(scope="module", params=["reference", "fused"])
def masks_of(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "fused" and DEVICE.type == "cpu":
            emulated = build_for_cpu(tmp_path_factory.mktemp("cuda_on_cpu") / "_cuda.so")
            patch.setattr(extension, "load", lambda: emulated)
            patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        elif request.param == "fused" and (obstacle := extension.obstacle(DEVICE)):
            pytest.skip(obstacle)
        function = getattr(attention_masks, request.param)

        def call(points, variances, thresholds, *sizes):
            inputs = (
                torch.tensor(x, dtype=torch.float32, device=DEVICE) for x in (points, variances, thresholds)
            )
            return function(*inputs, *sizes).cpu().numpy()

        yield call


def build_for_cpu(target):
    if not shutil.which("g++") or not sysconfig.get_platform().startswith("linux"):
        pytest.skip("needs g++ on Linux")
    pybind11 = pytest.importorskip("pybind11")
    includes = [HERE / "cuda_on_cpu", pybind11.get_include(), sysconfig.get_path("include")]
    sources = [SOURCES / "binding.cpp", SOURCES / "attention_masks.cu"]
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *(f"-I{path}" for path in includes)]
    subprocess.run(["g++", *flags, "-x", "c++", *sources, "-o", target], check=True)
    spec = importlib.util.spec_from_file_location("_cuda", target)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def slow_maps(points, variances, height, width, factor):
    y, x = np.mgrid[:height, :width]
    maps = np.array(
        [
            sum(weight * np.exp(-((x - px) ** 2 + (y - py) ** 2) / (2 * variance)) for px, py, weight in own)
            for own, variance in zip(points, variances, strict=True)
        ]
    )
    return (maps / maps.max((1, 2), keepdims=True))[:, ::factor, ::factor]


@drawn(
    20,
    (0, 1, 1, 1, 1, 1),
    seed=range(2**16),
    maps=range(1, 4),
    count=range(1, 10),
    rows=range(1, 20),
    columns=range(1, 20),
    factor=[1, 2, 4],
)
def test_masks_follow_the_formula(masks_of, seed, maps, count, rows, columns, factor):
    rng = np.random.default_rng(seed)
    height, width = rows * factor, columns * factor
    points = rng.uniform([-3, -3, 0.01], [width + 3, height + 3, 6], (maps, count, 3))
    variances, thresholds = rng.uniform(10, 200, maps), rng.uniform(0.1, 0.99, (maps, 5))
    margins = slow_maps(points, variances, height, width, factor)[:, None] - thresholds[..., None, None]
    masks = masks_of(points, variances, thresholds, height, width, factor)
    decided = np.abs(margins) > 1e-5
    assert masks.shape == margins.shape
    assert (masks == (margins > 0))[decided].all()


def test_the_peak_is_that_of_the_pixels_not_of_the_cells(masks_of):
    # The four latent pixels around the point are each at exp(−32/(2·16)) = 0.368 of its peak.
    masks = masks_of([[[4, 4, 5]]], [16], [[0.36, 0.37]], 16, 16, 8)
    assert masks[0, 0].all()
    assert not masks[0, 1].any()


def test_a_map_with_only_padding_masks_nothing(masks_of):
    masks = masks_of([[[0, 0, 0]], [[8, 0, 1e-6]]], [4, 4], [[0.0], [0.5]], 16, 16, 8)
    assert not masks[0].any()
    assert masks[1, 0].tolist() == [[False, True], [False, False]]
