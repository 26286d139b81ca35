"""A Ray of the tests' own, on loopback alone. A test file imports the fixture `local_cluster` from here."""

import os
import tempfile
from pathlib import Path

import pytest

ROOT = str(Path(__file__).parents[2])


@pytest.fixture(scope="module")
def local_cluster():
    """This process is connected to it, so `ray=` and `serve.run` use it. It has 4 CPUs and no GPU.

    Its workers can import `tests` and `examples`, and each has one thread.
    """
    ray = pytest.importorskip("ray")
    from hoifast.distributed.cluster import local_ray

    paths = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))
    # Not pytest's folders: the path of a socket in them would be too long.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        patch.setenv("PYTHONPATH", paths)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("RAY_enable_worker_prestart", "0")
        with local_ray(num_cpus=4, num_gpus=0, object_store_memory=2**27, _temp_dir=folder):
            yield ray
