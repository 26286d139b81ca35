"""Compiles the Triton kernels for GPUs that are not there: `python -m tests.kernels.compile_ahead 80 90`.

The real launchers run on tensors with no storage, against a driver that only names its target. So the block
sizes and specialisations are those of a real launch. It prints one line of JSON a kernel. `--networks`
compiles every launch of Stable Diffusion 1.5's U-Net and VAE instead of a sample, and `--candidates` the
tuner's candidates.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from hoifast_kernels import convolution, geglu, group_norm, hardware, layer_norm, operations
from hoifast_kernels.coefficients import Coefficients

META = torch.device("meta")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def convolution_inputs(batch, side, channels):
    weight = empty(channels, channels, 3, 3, dtype=torch.float16).to(memory_format=torch.channels_last)
    return empty(batch, side, side, channels, dtype=torch.float16), weight, 1, 1


def launch_candidates(ops):
    x, vector = empty(2, 32, 32, 640, dtype=torch.float16), empty(640)
    for module, arguments in (
        (group_norm, (x, None, vector[None], vector, vector, 32, 1e-5, True)),
        (layer_norm, (x, vector, 1e-5)),
        (geglu, (x, empty(5120, 640, dtype=x.dtype), empty(5120, dtype=x.dtype), x)),
        (convolution, convolution_inputs(2, 32, 640)),
        (convolution, convolution_inputs(1, 8, 1280)),
    ):
        for candidate in module.candidates(*arguments).values():
            candidate(*arguments)


def launch_sample(ops):
    half = {"dtype": torch.float16}
    for side, c1, c2 in (64, 640, 320), (32, 1280, 640), (8, 1280, 0), (512, 128, 0):
        skip = empty(2, side, side, c2, **half) if c2 else None
        vectors = empty(2, c1 + c2), empty(c1 + c2), empty(c1 + c2)
        ops.group_norm(empty(2, side, side, c1, **half), skip, *vectors, 32, 1e-5, True)
    ops.layer_norm(empty(2, 4096, 320, **half), empty(320), 1e-5)
    for dtype, merged in (torch.float16, True), (torch.bfloat16, False):
        x = empty(2, 4096, 320, dtype=dtype)
        ops.geglu(x, empty(2560, 320, dtype=dtype), empty(2560, dtype=dtype), x if merged else None)
    convolution.split_k(*convolution_inputs(2, 8, 1280), tiles=convolution.TILES[0])
    ops.interleave(empty(2, 33, 33, 2560, **half))
    single, pair, table = empty(1, 64, 64, 4), empty(1, 2, 64, 64, 4), empty(1, len(Coefficients._fields))
    for radius in 4, 15:
        ops.degrade(single, pair, empty(1, 2, 64, 64, dtype=torch.bool), table, radius)
    ops.guided_update(single, pair, table)
    ops.guided_update(single, pair, table, pair, pair, single, single, single)
    for pixels, width, heads in (1024, 640, 10), (256, 1280, 8):
        ops.token_attention(empty(1, pixels, width, **half), empty(1, 77, width, **half), empty(1, 77), heads)
    for side in 16, 32:
        ops.object_mask(empty(1, 5, side, side), empty(1, 512, 512, dtype=torch.bool))


def launch_networks(ops):
    from diffusers import AutoencoderKL, UNet2DConditionModel

    from hoifast_engines.engine import Networks
    from tests.support.checkpoints import SD15

    with META:
        networks = Networks(
            UNet2DConditionModel(**SD15["unet"]), AutoencoderKL(**SD15["vae"]), META, torch.float16
        )
    conditioning, latents = networks.unet.conditioning, empty(1, 64, 64, 4)
    networks.unet(latents, conditioning.time(empty(1)), conditioning.text(empty(1, 2, 77, 768)), ops)
    networks.encoder(*networks.decoder(latents, ops), ops)


def compile_for(architecture, launch):
    """Triton keeps its compiled kernels by device, so each architecture poses as a device of its own."""
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    kernels, run = {}, JITFunction.run

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with (
        patch.object(JITFunction, "run", compile_only),
        patch.object(hardware, "has_tma", lambda _: architecture >= 90),
        patch.object(hardware, "multiprocessors", lambda _: 132),
    ):
        launch(operations.fused(META))
    return kernels.values()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        spec = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", spec)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", spec)[1]),
        "tma": "cp.async.bulk.tensor" in ptx,
        "tensor_cores": "mma" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


if __name__ == "__main__":
    launches = {"--networks": launch_networks, "--candidates": launch_candidates}
    chosen = next((launch for flag, launch in launches.items() if flag in sys.argv), launch_sample)
    for architecture in map(int, filter(str.isdigit, sys.argv[1:])):
        for kernel in compile_for(architecture, chosen):
            print(json.dumps({"architecture": architecture, **describe(kernel)}))
