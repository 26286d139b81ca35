"""An image network in an ONNX file, run by ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from hoifast.errors import InputError
from hoifast_engines.backends.onnx_runtime import open_session
from hoifast_engines.errors import one_line


class OnnxNetwork:
    """Maps float32 [N, 3, H, W] to the file's outputs, on the host. H and W are fixed; N may be."""

    def __init__(self, path: Path, device: torch.device | str = "cpu") -> None:
        device = torch.device(device)
        providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            index = torch.cuda.current_device() if device.index is None else device.index
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": index}))
        self.on_host = len(providers) == 1

        try:
            self._session = open_session(path, providers)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            cause = one_line(error)
            raise InputError(f"{path} is not an ONNX model that can run here: {cause}") from error

        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        match [(node.type, *node.shape) for node in self._session.get_inputs()]:
            case [("tensor(float)", batch, 3, int(height), int(width))]:
                self.size = (height, width)
            case [("tensor(float)", batch, 3, _, _)] if "imgsz" in self.metadata:  # a dynamic YOLO export
                self.size = tuple(json.loads(self.metadata["imgsz"]))
            case inputs:
                raise InputError(
                    f"{path} should take one float32 input [N, 3, H, W] with fixed H and W, not {inputs}."
                )
        self.batch = batch if isinstance(batch, int) else None

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        name = self._session.get_inputs()[0].name
        batch = self.batch or len(images)
        padded = np.pad(images.numpy(force=True), [(0, -len(images) % batch), (0, 0), (0, 0), (0, 0)])
        runs = [self._session.run(None, {name: chunk}) for chunk in np.split(padded, len(padded) // batch)]
        return tuple(
            torch.from_numpy(np.concatenate(parts)[: len(images)]) for parts in zip(*runs, strict=True)
        )

    def output_shapes(self) -> list[tuple[int, ...]]:
        """For one image. They come from a run, because exporters often leave the declared ones symbolic."""
        return [tuple(output.shape) for output in self(torch.zeros(1, 3, *self.size))]
