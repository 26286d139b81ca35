"""OpenVINO, imported without its telemetry. All of hoifast gets the library from here.

`import openvino` reports to Google Analytics through the package `openvino_telemetry`, unless the user has
opted out. Where that package cannot be imported, OpenVINO binds a stub that does nothing.
"""

import sys

import torch

_TELEMETRY = "openvino_telemetry"

_loaded = sys.modules.get(_TELEMETRY)
sys.modules[_TELEMETRY] = None  # type: ignore[assignment]  # importing it now raises ImportError
try:
    import openvino as ov  # noqa: TID251
    from openvino import opset15 as opset  # noqa: TID251
finally:
    del sys.modules[_TELEMETRY]
    if _loaded is not None:
        sys.modules[_TELEMETRY] = _loaded

# One for the life of the process. A Core gives its thread a signal stack, and frees it even if the thread
# still has it, so that the next Ctrl-C would be a segmentation fault.
CORE = ov.Core()

__all__ = ["CORE", "compile_for_cpu", "opset", "ov"]


def compile_for_cpu(model: ov.Model, precision: str = "dynamic") -> ov.CompiledModel:
    """With `dynamic`, each tensor keeps the precision that it has in the graph."""
    options = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # or two processes would take the same cores
    }
    return CORE.compile_model(model, "CPU", options)
