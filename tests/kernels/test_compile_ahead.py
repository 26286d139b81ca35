import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

MATMULS = "_geglu", "_split_k_convolution"
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # a block's limit on Ampere, Ada and Hopper


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(architecture):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_ahead", str(architecture)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    kernels = [json.loads(line) for line in printed.splitlines()]
    names = {
        "_group_norm",
        "_layer_norm",
        "_geglu",
        "_split_k_convolution",
        "_sum_parts",
        "_interleave",
        "_degrade",
        "_guided_update",
        "_token_attention",
        "_object_mask",
    }
    assert {kernel["name"] for kernel in kernels} == names
    assert sum(kernel["name"] == "_degrade" for kernel in kernels) == 1  # for both of its radii
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel
        assert kernel["spilled"] == 0, kernel
        assert not kernel["atomics"], kernel
        assert kernel["tensor_cores"] == (kernel["name"] in (*MATMULS, "_token_attention")), kernel
        assert kernel["tma"] == (kernel["name"] in MATMULS and architecture >= 90), kernel
