"""The models behind the cases' names. Those of one job are loaded together, so that they can take turns."""

import gc
import warnings
from functools import partial

import pytest
import torch

from hoifast import Pipeline
from hoifast.perception.perceiver import Perceiver
from hoifast_engines.errors import EngineError
from hoifast_engines.selection import choose_backend
from tests.benchmarks import files, inpainting
from tests.benchmarks.detectors import StockMaskRCNN, counted, hand_over
from tests.benchmarks.stock import StockNetworks
from tests.benchmarks.workload import ENGINES
from tests.support.compare import DEVICE

OTHER_MODELS = {"sd2": files.write_sd2, "sdxl": files.write_sdxl}


class Contenders:
    def __init__(self, workload):
        self.workload, self._model, self._loaded = workload, None, {}
        self.warmed = []  # the pipelines that have run a default `generate`

    def among(self, *cases, model="sd15"):
        """Those of `cases` that were chosen and can run: a `Pipeline` for an engine, else `StockNetworks`."""
        if model != self._model:
            self.unload()
            self._model = model
        found = {case: self._get(case) for case in cases if case in self.workload.cases and self._runs(case)}
        return found or pytest.skip("none of its cases was chosen")

    def pipeline(self, model="sd15"):
        return self.among(self.workload.engine, model=model)[self.workload.engine]

    def perceiver(self):
        """The baselines' detectors, as torchvision and ONNX Runtime run them."""
        if "perceiver" not in self._loaded:
            self._loaded["perceiver"] = Perceiver(DEVICE, **counted(self.workload, StockMaskRCNN))
        return self._loaded["perceiver"]

    def checkpoint(self, model):
        if model in OTHER_MODELS:
            return files.once(
                self.workload.beside(model), partial(OTHER_MODELS[model], full=self.workload.full)
            )
        return inpainting.models(self.workload)[0] if model == "inpainting" else self.workload.checkpoint

    def unload(self):
        self._loaded.clear()
        self.warmed.clear()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def _runs(self, case):
        """An engine that can run here, and then differs from `torch`, is a failure."""
        engine = "openvino" if case.endswith("openvino") else case
        try:
            if engine in ENGINES:
                choose_backend(engine, DEVICE, self.workload.dtype)
        except EngineError as error:
            warnings.warn(f"{case} is left out: {error}", stacklevel=1)
            return False
        return True

    def _get(self, case):
        if case in ENGINES:
            key, load = case, partial(self._pipeline, case)
        else:
            runtime = next((each for each in ("compiled", "openvino") if case.endswith(each)), "eager")
            key = runtime, torch.float32 if case == "released" else self.workload.dtype
            load = partial(StockNetworks, self.checkpoint(self._model), DEVICE, key[1], runtime)
        if key not in self._loaded:
            self._loaded[key] = load()
        return self._loaded[key]

    def _pipeline(self, engine):
        workload, model = self.workload, self._model
        options = counted(workload) | (
            {"adapter": inpainting.models(workload)[1]} if model == "inpainting" else {}
        )
        pipeline = Pipeline.load(
            self.checkpoint(model), engine=engine, device=DEVICE, dtype=workload.precision, **options
        )
        hand_over(pipeline, options["detector"])
        pipeline.enable_tuning()  # as the baselines compile
        assert pipeline.engine == engine
        assert (pipeline.models.primary.safety is None) == (model == "sdxl")  # as in diffusers' pipelines
        return pipeline
