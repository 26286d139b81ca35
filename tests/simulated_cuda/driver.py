"""Puts the simulated device where torch and Triton expect a real one."""

import ctypes
import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_cuda import memory, tensors, timeline

NAME, CAPABILITY = "Simulated GPU", (9, 0)
_kept = []  # for the life of the process


def obstacle():
    """Why the device cannot be simulated here, or None if it can."""
    if torch.cuda.is_available():
        return "there is a real GPU, on which tests/cuda runs"
    if sys.platform != "linux" or torch.version.cuda is None or not torch.__version__.startswith("2.14."):
        return "the simulated device needs Linux and a CUDA build of torch 2.14"
    return None


def is_installed():
    return torch.cuda.Stream is timeline.Stream


def install():
    """For the rest of the process. Call it before hoifast is imported."""
    import torchvision  # noqa: F401  (it looks at the real torch as it loads)

    _replace_the_runtime()
    _replace_generators()
    _deny_a_context()
    _replace_kernels()
    bootstrap = threading.Thread._bootstrap_inner
    threading.Thread._bootstrap_inner = lambda thread: _modes()(bootstrap)(thread)
    _kept.append(main := _modes())
    main.__enter__()


@contextmanager
def _modes():
    """Each thread has its own. One that ended inside them could abort the process as Python shuts down."""
    with torch.autograd.set_multithreading_enabled(False), tensors.Functions(), tensors.Dispatch():
        yield


def _replace_the_runtime():
    def nothing(*_, **__):
        pass

    def always(value):
        return lambda *_, **__: value

    major, minor = CAPABILITY
    properties = SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132
    )
    vars(torch.cuda).update(
        dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "manual_seed", "manual_seed_all"], nothing),
        is_available=always(True),
        is_bf16_supported=always(True),
        device_count=always(1),
        current_device=always(0),
        device=always(nullcontext()),
        get_device_name=always(NAME),
        get_device_capability=always(CAPABILITY),
        get_device_properties=always(properties),
        mem_get_info=memory.mem_get_info,
        Stream=timeline.Stream,
        stream=timeline.on_stream,
        current_stream=timeline.current_stream,
        synchronize=timeline.synchronize,
        set_sync_debug_mode=timeline.set_sync_debug_mode,
        get_sync_debug_mode=timeline.get_sync_debug_mode,
        CUDAGraph=timeline.Graph,
        graph=timeline.capture,
        is_current_stream_capturing=timeline.is_capturing,
    )
    torch.accelerator.is_available = always(True)
    torch.backends.cudnn.enabled, torch.backends.cudnn.version = False, always(0)
    torch._C._ensureCUDADeviceGuardSet()
    # `Module.to` would set a parameter's `data`, which a wrapper cannot take. This makes it replace it.
    compatible = torch._has_compatible_shallow_copy_type
    torch._has_compatible_shallow_copy_type = lambda a, b: (
        a is b or (tensors.OnDevice not in (type(a), type(b)) and compatible(a, b))
    )


def _replace_generators():
    real = torch.Generator

    class AnyDevice(type(real)):
        def __instancecheck__(cls, value):
            return isinstance(value, real)

    class Generator(real, metaclass=AnyDevice):
        def __new__(cls, device="cpu"):
            generator = real()
            if torch.device(device).type == "cuda":
                tensors.generators.append(generator)
            return generator

    torch.Generator = Generator


def _deny_a_context():
    """Autograd asks the driver through `CUDAHooks::hasPrimaryContext`, a virtual method. It now says no."""
    find_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    find_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, header, slot, word = find_hooks(), 2, 4, ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * 96).from_buffer_copy(ctypes.string_at(hooks[0] - header * word, 96 * word))
    deny = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: False)
    table[header + slot] = ctypes.cast(deny, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header * word
    _kept.extend([table, deny])


def _replace_kernels():
    import triton.testing

    from hoifast_kernels import convolution, extension, operations

    def count_launches(call, **_):
        before = timeline.counts["launches"]
        call()
        return (timeline.counts["launches"] - before) / 1e3

    triton.testing.do_bench = count_launches
    extension.obstacle = lambda device: None
    for name in set(vars(operations.REFERENCE)) - {"convolution", "attention", "add_linear"}:  # torch's own
        module = operations.MODULES[name]
        module.fused = tensors.as_kernel(module.reference)
    convolution.split_k = tensors.as_kernel(convolution.reference)
