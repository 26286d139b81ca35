import sys
from pathlib import Path

import pytest

from tests.simulated_cuda import driver

if obstacle := driver.obstacle():
    sys.exit(obstacle)
driver.install()
sys.exit(pytest.main([str(Path(__file__).parents[1] / "cuda"), *sys.argv[1:]]))
