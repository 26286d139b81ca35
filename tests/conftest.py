import os

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one
os.environ["HF_HUB_OFFLINE"] = "1"

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HOIFAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A diffusers folder of small random networks, for 64×64 images."""
    from tests.support.checkpoints import random_pipeline

    folder = tmp_path_factory.mktemp("tiny")
    random_pipeline().save_pretrained(folder)
    return folder
