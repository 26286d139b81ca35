"""Real weights, where the model hub can be reached. The tests themselves run offline."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

FETCH = (
    "import sys, huggingface_hub as hub;"
    "print(hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.txt', '*.safetensors']))"
)


@cache
def hub_model(name):
    """The local folder of a hub model."""
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    fetched = subprocess.run([sys.executable, "-c", FETCH, name], env=online, capture_output=True, text=True)
    if fetched.returncode:
        pytest.skip(f"{name} cannot be downloaded: {fetched.stderr.strip().splitlines()[-1]}")
    return Path(fetched.stdout.splitlines()[-1])
