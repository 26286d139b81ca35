"""Compiles an ONNX file into one engine. Its optimisation profiles are static, and share the weights."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from hoifast_engines.backends.trt.library import Library
from hoifast_engines.graph_spec import Profile
from hoifast_engines.storage import atomic_write

log = logging.getLogger(__name__)

PLAN, NAMES = "engine.plan", "names.json"
REPORT_SECONDS = 20


def _monitor(api: Any) -> Any:
    """TensorRT asks it after each step whether the build is still `wanted`."""

    class Monitor(api.IProgressMonitor):
        wanted = True

        def step_complete(self, *_: object) -> bool:
            return self.wanted

        def phase_start(self, *_: object) -> None: ...

        def phase_finish(self, *_: object) -> None: ...

    return Monitor()


@contextmanager
def _timing_cache(config: Any, path: Path) -> Iterator[None]:
    """TensorRT's timings of its kernels go by a layer's shapes, so they serve other weights and LoRAs too."""
    stored = b""
    with suppress(OSError):
        stored = path.read_bytes()
    for content in stored, b"":  # one that is damaged, or that TensorRT refuses, starts again
        timings = config.create_timing_cache(content)  # it has to outlive the build
        if timings is not None and config.set_timing_cache(timings, False):
            break
    yield
    with suppress(OSError), atomic_write(path) as scratch:
        scratch.write_bytes(config.get_timing_cache().serialize())


def _compile(
    library: Library, graph: Path, profiles: list[Profile], folder: Path, monitor: Any, timings: Path | None
) -> None:
    api = library.api
    builder = api.Builder(library.logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, library.logger)
    library.need(parser.parse_from_file(str(graph)), f"read {graph.name}")
    inputs = [network.get_input(index).name for index in range(network.num_inputs)]
    outputs = [network.get_output(index).name for index in range(network.num_outputs)]

    config = builder.create_builder_config()
    config.progress_monitor = monitor
    config.clear_flag(api.BuilderFlag.TF32)  # what is fp32 in the graph needs to be
    if library.rtx:
        config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or no CUDA graph could capture it
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for name, shape in zip(inputs, shapes, strict=True):
            profile.set_shape(name, shape, shape, shape)
        library.need(config.add_optimization_profile(profile) >= 0, f"take the shapes {shapes}")

    with _timing_cache(config, timings) if timings else nullcontext():
        plan = library.need(builder.build_serialized_network(network, config), "build it")
    (folder / PLAN).write_bytes(plan)
    (folder / NAMES).write_text(json.dumps([inputs, outputs]))


def build(
    library: Library,
    graph: Path,
    profiles: list[Profile],
    folder: Path,
    device: torch.device,
    stop: threading.Event | None = None,
    timings: Path | None = None,
) -> None:
    """TensorRT gets a thread of its own: it would swallow a Ctrl-C that arrived in a callback."""
    monitor, began = _monitor(library.api), time.monotonic()

    def work() -> None:
        torch.get_device_module(device).set_device(device)
        _compile(library, graph, profiles, folder, monitor, timings)

    with ThreadPoolExecutor(1) as pool:
        try:
            task = pool.submit(work)
            reported = began
            while not wait([task], min(1, REPORT_SECONDS)).done and not (stop and stop.is_set()):
                if (now := time.monotonic()) - reported >= REPORT_SECONDS:
                    log.info("%s has been at it for %.0f s.", library.title, now - began)
                    reported = now
        finally:
            monitor.wanted = False
    task.result()
