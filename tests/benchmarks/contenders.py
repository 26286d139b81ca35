"""The models behind the cases' names. One is loaded at a time, so each has the device to itself."""

import gc

import pytest
import torch

from hoifast import Pipeline
from hoifast.perception.perceiver import Perceiver
from hoifast_engines.errors import EngineError
from hoifast_engines.selection import choose_backend
from tests.benchmarks.detectors import StockMaskRCNN, counted
from tests.benchmarks.stock import StockNetworks
from tests.benchmarks.workload import HALF
from tests.support.compare import DEVICE

ENGINES = ["triton", "trt", "onnx", "torch"]
# Cases with one model run together, in this order, so that each model is loaded and compiled once.
MODELS = {engine: engine for engine in ENGINES} | {
    "released": "fp32",
    "eager": "eager",
    "null-text": "eager",
    "compiled": "compiled",
    "released-compiled": "compiled",
    "tuned-compiled": "compiled",
}


class Contenders:
    def __init__(self, workload):
        self.workload = workload
        self._name = self._loaded = None

    def __getitem__(self, case):
        """A `Pipeline` for an engine, and diffusers' networks with a `Perceiver` for a peer."""
        if case in ENGINES:
            return self.only(case, lambda: self._pipeline(case))
        return self.only(MODELS[case], lambda: self._stock(MODELS[case]))

    def only(self, name, load):
        if name != self._name:
            self._name = self._loaded = None
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            self._loaded = load()
            self._name = name
        return self._loaded

    def skip_if_unusable(self, engine):
        """An engine that can run here, and then fails its proof, is a failure."""
        try:
            choose_backend(engine, DEVICE, HALF)
        except EngineError as error:
            pytest.skip(str(error))

    def _pipeline(self, engine):
        self.skip_if_unusable(engine)
        workload = self.workload
        pipeline = Pipeline.load(workload.checkpoint, engine=engine, device=DEVICE, **counted(workload))
        assert pipeline.engine == engine
        assert pipeline.models.primary.safety is not None
        return pipeline

    def _stock(self, name):
        dtype = torch.float32 if name == "fp32" else HALF
        networks = StockNetworks(self.workload.checkpoint, DEVICE, dtype, compiled=name == "compiled")
        assert networks.pipeline.unet.dtype == networks.pipeline.safety_checker.dtype == dtype
        return networks, Perceiver(DEVICE, **counted(self.workload, StockMaskRCNN))
