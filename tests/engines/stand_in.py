"""A stand-in for the part of TensorRT that needs a GPU. Parsing and building are TensorRT-RTX's own.

It holds its caller to the documented order of calls, and computes with ONNX Runtime on the raw addresses
that it was given. So it tests hoifast's side of the interface, and says nothing of TensorRT's kernels.
"""

import copy
import ctypes
import hashlib
from types import SimpleNamespace

import numpy as np
import torch

from hoifast_engines.backends.onnx_runtime import open_session
from hoifast_engines.backends.trt import builder, library, program

STREAM = 7
TYPES = {"tensor(float)": ("FLOAT", np.float32), "tensor(float16)": ("HALF", np.float16)}


class Context:
    def __init__(self, engine):
        self.engine, self.profile, self.shapes, self.addresses, self.memory = engine, 0, {}, {}, None
        self.warm = False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert stream_handle == STREAM
        self.profile, self.shapes = profile_index, {}
        return True

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return shape == self.engine.profiles[self.profile][self.engine.inputs.index(name)]

    def get_tensor_shape(self, name):
        zeros = {each: np.zeros(self.shapes[each], self.engine.types[each][1]) for each in self.engine.inputs}
        self.shapes[name] = self.engine.session.run([name], zeros)[0].shape
        return self.shapes[name]

    def set_tensor_address(self, name, memory):
        self.addresses[name] = memory
        return True

    def set_device_memory(self, memory, size):
        assert size >= self.engine.get_device_memory_size_for_profile_v2(self.profile)
        self.memory, self.warm = memory, False

    def is_stream_capturable(self, stream):
        return self.engine.gpu.capturable

    def execute_async_v3(self, stream_handle):
        gpu = self.engine.gpu
        assert stream_handle == STREAM
        assert self.memory is not None
        if gpu.capture is None:
            self.warm = True
            self.compute()
        else:
            assert self.warm, "an enqueue has to come between a change to a context and its capture"
            gpu.capture.append(copy.copy(self))
        return gpu.works

    def compute(self):
        self.engine.gpu.scratch_used.append(self.memory)
        results = self.engine.session.run(None, {name: self._view(name) for name in self.engine.inputs})
        for name, result in zip(self.engine.outputs, results, strict=True):
            self._view(name)[...] = result

    def _view(self, name):
        shape, dtype = self.shapes[name], np.dtype(self.engine.types[name][1])
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(memory, dtype).reshape(shape)


class Engine:
    def __init__(self, gpu, session, profiles):
        self.gpu, self.session, self.profiles = gpu, session, profiles
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self.inputs, self.outputs = [node.name for node in inputs], [node.name for node in outputs]
        self.types = {node.name: TYPES[node.type] for node in inputs + outputs}

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, setting):
        api = self.gpu.api
        if isinstance(setting, RuntimeConfig):
            eager = api.DynamicShapesKernelSpecializationStrategy.EAGER
            assert setting.dynamic_shapes_kernel_specialization_strategy == eager
            setting = setting.allocation
        assert setting == api.ExecutionContextAllocationStrategy.USER_MANAGED
        return Context(self)

    def get_tensor_dtype(self, name):
        return getattr(self.gpu.api.DataType, self.types[name][0])

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return 256 * int(np.prod(self.profiles[profile_index][0]))


class RuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self.allocation = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True


class BuilderConfig:
    """Its timing cache, which TensorRT-RTX only takes beside a GPU. A sound one is a row of plus signs."""

    def create_timing_cache(self, serialized_timing_cache):
        if serialized_timing_cache.strip(b"+"):
            return None
        timings = SimpleNamespace(
            content=serialized_timing_cache, serialize=lambda: memoryview(timings.content)
        )
        return timings

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache
        return True

    def get_timing_cache(self):
        return self.timings


class Gpu:
    """Installs the stand-in. `library` is TensorRT-RTX with it in place of the runtime."""

    def __init__(self, monkeypatch):
        real, build = library.load("tensorrt_rtx"), builder.build
        self.api, self.built, self.scratch_used = real.api, {}, []
        self.capture, self.captures, self.capturable, self.works = None, 0, True, True
        self.library = copy.copy(real)
        runtime = SimpleNamespace(
            deserialize_cuda_engine=lambda plan: self.built[hashlib.sha256(plan).digest()]
        )
        self.library.api = SimpleNamespace(**vars(real.api) | {"Runtime": lambda logger: runtime})

        def build_and_keep(_, graph, profiles, folder, device, stop, timings):
            build(real, graph, profiles, folder, device, stop)
            plan = (folder / builder.PLAN).read_bytes()
            self.built[hashlib.sha256(plan).digest()] = Engine(self, open_session(graph), profiles)

        monkeypatch.setattr(builder, "build", build_and_keep)
        monkeypatch.setattr(program, "GraphCapturer", lambda: self._capture_graph)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=STREAM))

    def _capture_graph(self, plan):
        """Like a CUDA graph, a replay keeps the addresses of the capture."""
        plan()
        launches = self.capture = []
        outputs = plan()
        self.capture, self.captures = None, self.captures + 1

        def replay():
            for launch in launches:
                launch.compute()
            return outputs

        return replay
