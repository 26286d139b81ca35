"""Runs a built engine on PyTorch's buffers and stream."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.backends.runners import Outputs, Plan
from hoifast_engines.backends.trt.builder import NAMES, PLAN
from hoifast_engines.backends.trt.library import Library
from hoifast_engines.graph_spec import Profile

DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16}


class Scratch:
    """One block for the activations of all engines, which take turns on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.block = torch.empty(0, dtype=torch.uint8, device=device)

    def reserve(self, size: int) -> Tensor:
        if size > len(self.block):
            self.block = self.block.new_empty(size)  # aligned to 512 bytes, and TensorRT asks for 256
        return self.block


class TrtProgram:
    def __init__(self, library: Library, folder: Path, profiles: list[Profile], scratch: Scratch) -> None:
        api = library.api
        runtime = api.Runtime(library.logger)
        engine = library.need(runtime.deserialize_cuda_engine((folder / PLAN).read_bytes()), "load an engine")
        setting, kernels = api.ExecutionContextAllocationStrategy.USER_MANAGED, None
        if library.rtx:
            # It compiles kernels on the device. Left lazy, a CUDA graph would capture their slow stand-ins.
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(setting)
            eager = api.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            kernels = config.create_runtime_cache()  # shared by the profiles
            config.set_runtime_cache(kernels)
            setting = config
        # Attributes are released in this order, and TensorRT's objects must go before what they came from.
        self.setting, self.kernels, self.engine, self.runtime = setting, kernels, engine, runtime
        self.library, self.profiles, self.scratch = library, profiles, scratch
        self.inputs, self.outputs = json.loads((folder / NAMES).read_text())

    def __call__(self, buffers: list[Tensor]) -> Plan:
        return TrtPlan(self, buffers)


class TrtPlan:
    """One profile. It has a context to itself, because a CUDA graph captures that context's state."""

    def __init__(self, program: TrtProgram, buffers: list[Tensor]) -> None:
        engine, need = program.engine, program.library.need
        index = program.profiles.index(tuple(tuple(buffer.shape) for buffer in buffers))
        context = need(engine.create_execution_context(program.setting), "make a context")
        need(context.set_optimization_profile_async(index, _stream()), "select a profile")
        for name, buffer in zip(program.inputs, buffers, strict=True):
            need(context.set_input_shape(name, tuple(buffer.shape)), f"take the shape of {name}")
        self.outputs = tuple(
            buffers[0].new_empty(
                tuple(context.get_tensor_shape(name)), dtype=DTYPES[engine.get_tensor_dtype(name).name]
            )
            for name in program.outputs
        )
        for name, tensor in zip([*program.inputs, *program.outputs], [*buffers, *self.outputs], strict=True):
            need(context.set_tensor_address(name, tensor.data_ptr()), f"take the address of {name}")
        self.needs: int = engine.get_device_memory_size_for_profile_v2(index)
        self.captured: tuple[int, Plan] | None = None  # the scratch block's address then, and the replay
        self.context, self.program = context, program  # in this order, as above

    def __call__(self) -> Outputs:
        library, block = self.program.library, self.program.scratch.reserve(self.needs)
        if self.captured is None or self.captured[0] != block.data_ptr():
            self.context.set_device_memory(block.data_ptr(), len(block))
            enqueue = partial(_enqueue, library, self.context, self.outputs)
            capturable = not library.rtx or self.context.is_stream_capturable(_stream())
            self.captured = block.data_ptr(), GraphCapturer()(enqueue) if capturable else enqueue
        return self.captured[1]()


def _stream() -> int:
    return torch.cuda.current_stream().cuda_stream


def _enqueue(library: Library, context: Any, outputs: Outputs) -> Outputs:
    library.need(context.execute_async_v3(_stream()), "run an engine")
    return outputs
