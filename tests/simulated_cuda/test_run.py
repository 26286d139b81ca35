import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated_cuda import driver


def test_every_task_runs_on_the_simulated_device(tmp_path):
    if obstacle := driver.obstacle():
        pytest.skip(obstacle)
    command = [sys.executable, "-m", "tests.simulated_cuda", "-q", f"--basetemp={tmp_path}"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr
