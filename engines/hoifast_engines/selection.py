"""Turns the names that a user gives into a device, a precision and a verified engine."""

import logging
import platform
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil
import torch

from hoifast_engines import cache
from hoifast_engines.backends.onnx_runtime import OnnxBackend
from hoifast_engines.backends.pytorch import Backend, TorchBackend, TritonBackend, triton_obstacle
from hoifast_engines.backends.trt.backend import TrtBackend
from hoifast_engines.engine import Engine, Networks
from hoifast_engines.errors import EngineError, Message, Option, one_line
from hoifast_engines.probes import probes, repeated, step_seconds, warm
from hoifast_engines.verification import verify

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CPU_ENGINES = "openvino", "onnx"
FULL_SIZE = 10**8  # a U-Net's weights. A smaller one has finished on `torch` before its graphs are made
OPENVINO_ROOM = 4 * 10**9  # bytes for the libraries and the other models


def gpu_obstacle() -> str | None:
    """Why an NVIDIA GPU that is present cannot be used. A driver that CUDA refuses still counts GPUs."""
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):  # the driver's own program
        return (
            "this PyTorch has no CUDA, so it cannot use the NVIDIA GPU: "
            "install a CUDA build of torch and torchvision, as hoifast's README shows"
        )
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = one_line(error).partition(". ")[0]
        return (
            f"this PyTorch, built for CUDA {torch.version.cuda}, cannot use the GPU ({cause}): "
            "update the NVIDIA driver (CUDA 13 needs 580 or later), or install a PyTorch for an older CUDA"
        )
    return None


def choose_device(name: str | torch.device) -> torch.device:
    """Raises ValueError for a device that this machine does not have."""
    present = ["cpu", *["mps"] * torch.backends.mps.is_available()]
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    name = str(name)
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{torch.cuda.current_device()}"
    elif name == "auto":
        name = present[-1]
        if obstacle := gpu_obstacle():
            log.warning("Running on the CPU, because %s.", obstacle)
    elif name.startswith("cuda") and (obstacle := gpu_obstacle()):
        raise ValueError(obstacle)
    if name not in present:
        raise ValueError(f"there is no device {name!r} here: use one of {', '.join(present)}")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device, engine: str = "auto", parameters: int = 0) -> torch.dtype:
    """On a CPU, `auto` depends on the model: `parameters` counts its U-Net's, once they are known."""
    if name != "auto":
        return DTYPES[name]
    if device.type != "cpu":
        return torch.float16
    with suppress(EngineError):  # OpenVINO knows whether the processor has bf16 instructions
        if parameters >= FULL_SIZE and engine != "onnx" and torch.bfloat16 in _openvino().dtypes:
            return torch.bfloat16
    return torch.float32


def choose_backend(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Backend:
    """Quick, so that an engine that cannot run is refused before any model loads."""
    if name in CPU_ENGINES and device.type != "cpu":
        raise EngineError(
            f"the {name} engine runs on the CPU, not on {device}. Use ", Option("device", "cpu")
        )
    backend: Backend = TorchBackend()
    if name == "trt":
        backend = TrtBackend.on(device)
    elif name == "onnx":
        backend = OnnxBackend(device)
    elif name == "openvino":
        backend = _openvino()
    elif name == "triton" or (name == "auto" and triton_obstacle(device) is None):
        backend = TritonBackend(device)
    if dtype not in backend.dtypes:
        usable = " or ".join(label for label, each in DTYPES.items() if each in backend.dtypes)
        raise EngineError(
            f"the {backend.name} engine cannot run in {dtype} here. Set ",
            Option("dtype"),
            f" to {usable}",
            field="dtype",
        )
    return backend


def _openvino(warn: Callable[[str], None] | None = None) -> Backend:
    try:
        from hoifast_engines.backends.openvino.backend import OpenVinoBackend
    except ImportError as error:
        raise EngineError(f"OpenVINO cannot be loaded ({error}): pip install openvino") from error
    return OpenVinoBackend(warn)


def prepare(networks: Networks, backend: Backend, *, named: bool, warn: Callable[[str], None]) -> Engine:
    """An engine that was `named` works or fails. Otherwise `backend` gives way to a faster one."""
    if not named and _suits_openvino(networks):
        with suppress(EngineError):  # it is not installed on every x86 system
            if networks.dtype in (faster := _openvino(warn)).dtypes:
                backend = faster
            else:
                log.warning("On this CPU, %s may be several times slower than fp32.", networks.dtype)
    engine = _verified(networks, backend, named=named, warn=warn)
    if named or networks.switch or networks.device.type != "cuda":  # TensorRT's weights cannot be switched
        return engine
    return timed_faster(engine) or engine


def _suits_openvino(networks: Networks) -> bool:
    on_x86 = networks.device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    weights = list(networks.unet.buffers()) if isinstance(networks.unet, torch.nn.Module) else []
    needed = 2 * sum(weight.nbytes for weight in weights) + OPENVINO_ROOM  # with Winograd's, and the graphs
    fits = needed < psutil.virtual_memory().total
    return on_x86 and fits and sum(weight.numel() for weight in weights) >= FULL_SIZE


def _verified(networks: Networks, backend: Backend, *, named: bool, warn: Callable[[str], None]) -> Engine:
    """One that `auto` picked, and that fails its comparison, gives way to `torch` and says so."""
    reference = Engine(networks, TorchBackend())
    if backend.name == reference.name:
        return reference
    engine = Engine(networks, backend)
    try:
        verify(engine, reference)
    except EngineError as error:
        if named:
            raise
        warn(Message("using the torch engine, because ", error.message))
        return reference
    return engine


def timed_faster(rival: Engine) -> Engine | None:
    """The `trt` engine, if it beat `rival` and its graphs are still there. It will build nothing."""
    timing = (entry := cache.find(rival.cache_key("timing"))) and entry.recall("timing")
    if not timing or timing["seconds"] >= timing["against"]:
        return None
    with suppress(EngineError):  # such as a TensorRT that has been uninstalled since
        backend = TrtBackend.on(rival.device)
        if backend.library != timing["library"]:
            return None
        backend.stand_in = rival.backend
        engine = _verified(rival.networks, backend, named=True, warn=log.warning)
        with engine.exclusive():
            ready = all(getattr(engine, name).is_ready(*inputs) for name, inputs in probes(engine).items())
        if ready:
            log.info("Taking the trt engine, which is built and was timed faster than %s.", rival.name)
            return engine
    return None


def build(engine: Engine, sizes: Iterable[tuple[int, int]], images: int = 1) -> None:
    """Builds, verifies and tunes for batches of `images` at each (width, height).

    `trt` is then timed against the tuned engine that `auto` would otherwise take.
    """
    native, backend = (engine.networks.native_size,) * 2, engine.backend
    sizes = list(sizes) or [native]
    with engine.exclusive(), backend.preparing():
        for size in sizes:
            if backend.tuner is not None:
                warm(engine, size, images)
                continue
            for name, inputs in probes(engine, size).items():
                batched = isinstance(backend, TrtBackend) and name not in ("decoder", "encoder")
                getattr(engine, name)(*repeated(inputs, images if batched else 1))
    if isinstance(backend, TrtBackend) and native in sizes:
        networks, usual = engine.networks.held_on(engine.device), choose_backend("auto", engine.device)
        rival = _verified(networks, usual, named=False, warn=log.warning)
        build(rival, sizes, images)
        seconds, against = step_seconds(engine), step_seconds(rival)
        timing = {"library": backend.library, "seconds": seconds, "against": against}
        cache.obtain(rival.cache_key("timing"), networks.weights.label).remember("timing", timing)
        report = "A guided step takes %.2f ms on trt and %.2f ms on %s. `auto` takes the faster."
        log.info(report, 1e3 * seconds, 1e3 * against, rival.name)


def engine_to_build(device: torch.device) -> str:
    """What `auto` means when engines are built ahead of time. Building `trt` tunes `triton` too."""
    if device.type != "cuda":
        return "openvino"
    try:
        TrtBackend.on(device)
    except EngineError as error:
        log.info("Tuning the triton engine only, because %s", error)
        return "triton"
    return "trt"
