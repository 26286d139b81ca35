"""`hoifast doctor`."""

import json
import platform
from dataclasses import fields
from typing import Any, get_args

import click

from hoifast import __version__
from hoifast.request import EngineName

LIBRARIES = (
    "torch",
    "torchvision",
    "triton",
    "diffusers",
    "transformers",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxscript",
    "openvino",
    "tensorrt",
    "tensorrt-rtx",
)


def examine(device_name: str) -> dict[str, dict[str, Any]]:
    import torch

    from hoifast.runtime.registry import find_device
    from hoifast_engines import cache, selection
    from hoifast_engines.digests import version
    from hoifast_engines.errors import EngineError
    from hoifast_engines.storage import cache_dir
    from hoifast_kernels import extension
    from hoifast_kernels.operations import REFERENCE

    device = find_device(device_name)
    automatic = selection.choose_backend("auto", device)
    engines = {"auto": f"picks {automatic.name}"}
    if device.type == "cuda":
        engines["auto"] += ", or trt for a model that `hoifast engines build` timed faster on it"
    elif device.type == "cpu":
        engines["auto"] += ", or on x86 openvino for a full-size model"
    for name in get_args(EngineName)[1:]:
        try:
            own_device = find_device(device_name, name) if name in selection.CPU_ENGINES else device
            backend = selection.choose_backend(name, own_device)
            engines[name] = f"available, on {backend.library}" if hasattr(backend, "library") else "available"
        except EngineError as error:
            engines[name] = str(error)
    machine = {"python": platform.python_version(), "platform": platform.platform(), "device": str(device)}
    if obstacle := selection.gpu_obstacle():
        machine["gpu"] = obstacle
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        machine["gpu"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        machine["cuda"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return {
        "hoifast": {
            "version": __version__,
            "cache": str(cache_dir()),
            "engine cache": f"{sum(entry.size for entry in cache.entries()) / 1e9:.1f} GB",
            "extension": extension.obstacle(device) or "the CUDA extension is built and runs",
        },
        "machine": machine,
        "libraries": {library: version(library) for library in LIBRARIES},
        "engines": engines,
        "operations": {
            op.name: "reference"
            if getattr(automatic.ops, op.name) is getattr(REFERENCE, op.name)
            else "fused"
            for op in fields(REFERENCE)
        },
    }


@click.command(short_help="Show what is installed, and what can run here.")
@click.option("--device", default="auto", show_default=True, help="cpu, cuda, cuda:N or mps.")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def doctor(device: str, as_json: bool) -> None:
    """Show what is installed, which engines can run, and which operations use their PyTorch reference."""
    report = examine(device)
    if as_json:
        click.echo(json.dumps(report))
        return
    for section, rows in report.items():
        click.secho(section, bold=True)
        for name, value in rows.items():
            click.echo(f"  {name:<16} {value}")
