import os
from importlib.util import find_spec
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers share the cores; read when torch loads

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one
os.environ["HF_HUB_OFFLINE"] = "1"

if find_spec("hypothesis"):  # `tools.gpu_check` runs without it
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
    settings.load_profile("quick")

pytest_plugins = ["tests.support.adapters", "tests.support.pipelines"]

BENCHMARKS = Path(__file__).parent / "benchmarks"


def pytest_addoption(parser):
    add = parser.getgroup("benchmark").addoption
    add("--benchmark", action="store_true", help="Run hoifast's benchmarks, and nothing else.")
    add("--benchmark-full-size", action="store_true", help="Use full-size networks on a CPU too.")
    add("--benchmark-cases", metavar="NAMES", help="Engines and baselines, such as triton,tuned-compiled.")
    add("--benchmark-dtype", choices=["fp32", "bf16", "fp16"], help="The precision of both sides.")
    add("--benchmark-steps", type=int, help="Denoising steps: by default 50 on a GPU and 10 on a CPU.")
    add("--benchmark-size", type=int, metavar="PIXELS", help="The SD 1.5 images' side: 512, or 128 if small.")
    add("--benchmark-repeats", type=int, help="Turns of each whole job.")
    add("--benchmark-table", type=Path, metavar="FILE", help="Also write the table's rows there, as JSON.")
    add("--benchmark-models", type=Path, metavar="DIR", help="Keep the random models here, and reuse them.")
    add("--benchmark-pose-model", type=Path, metavar="FILE", help="An ONNX RTMPose-m, if mmpose is missing.")


def pytest_configure(config):
    if config.getoption("benchmark") and not config.getoption("benchmark_verbose"):
        config.option.benchmark_quiet = True  # the benchmarks print one table of their own


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("benchmark") and not collection_path.is_relative_to(BENCHMARKS)) or None


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        return bool(item.get_closest_marker("benchmark")) == config.getoption("benchmark")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(pytestconfig, tmp_path_factory):
    """Benchmarks that keep their models also keep those models' engines and tuned kernels."""
    kept = pytestconfig.getoption("benchmark_models")
    os.environ["HOIFAST_CACHE"] = str(kept.resolve() / "cache" if kept else tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A diffusers folder of small random networks, for 64×64 images."""
    from tests.support.checkpoints import random_pipeline

    folder = tmp_path_factory.mktemp("tiny")
    random_pipeline().save_pretrained(folder)
    return folder
