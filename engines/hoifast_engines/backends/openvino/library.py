"""OpenVINO, imported without its telemetry. All of hoifast gets the library from here.

`import openvino` reports to Google Analytics through the package `openvino_telemetry`, unless the user has
opted out. Where that package cannot be imported, OpenVINO binds a stub that does nothing.
"""

import sys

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

__all__ = ["CORE", "opset", "ov"]
