"""The `onnx` engine: the exported graphs on ONNX Runtime, on the CPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from hoifast_engines.backends.compiled import CompiledBackend, Program
from hoifast_engines.backends.runners import Outputs, Plan
from hoifast_engines.errors import EngineError, Option, one_line
from hoifast_engines.graph_spec import Profile
from hoifast_kernels.operations import REFERENCE

GRAPH = "graph.onnx"


def open_session(path: Path, providers: Sequence[Any] = ("CPUExecutionProvider",)) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle workers would otherwise spin on the cores that torch needs next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def _explained(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        cause = one_line(error)
        raise EngineError(f"ONNX Runtime failed ({cause}). Use ", Option("engine", "torch")) from error


class OnnxBackend(CompiledBackend):
    name = "onnx"
    library = f"ONNX Runtime {onnxruntime.__version__}"
    build_time = "a few minutes"
    largest_bucket = 2  # a CPU gains little from more, and every bucket has to be verified
    resident_bytes = 4 * 10**9
    dtypes = (torch.float32, torch.float16)

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, REFERENCE)

    def build(self, write: Callable[[Path], Path], profiles: list[Profile], folder: Path) -> None:
        write(folder / GRAPH)

    def load(self, folder: Path, profiles: list[Profile]) -> Program:
        session = _explained(open_session, folder / GRAPH)

        def plan(buffers: list[Tensor]) -> Plan:
            feeds = {
                node.name: buffer.numpy() for node, buffer in zip(session.get_inputs(), buffers, strict=True)
            }

            def run() -> Outputs:
                return tuple(map(torch.from_numpy, _explained(session.run, None, feeds)))

            return run

        return plan
