"""Writes a network's inference form as ONNX. Every tensor keeps the precision that it has there."""

import gc
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from hoifast_engines.backends.runners import Outputs
from hoifast_engines.errors import EngineError, Option
from hoifast_engines.graph_spec import GraphSpec
from hoifast_engines.networks.lowering import on_device
from hoifast_kernels.operations import REFERENCE, Operations

OPSET = 20
WIDE_LOGITS = 4096**2  # at a time, for each head of each row
_exporting = threading.Lock()  # the exporter's state, like the warning filters, is the process's


def _wide_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """PyTorch's kernels keep the logits in fp32. A graph has to say so, and then stores them: so in parts."""
    if heads > 1 and query.shape[1] * key.shape[1] > WIDE_LOGITS:  # TensorRT would merge a few parts again
        by_head = zip(*(x.chunk(heads, -1) for x in (query, key, value)), strict=True)
        return torch.cat([_wide_attention(q, k, v, 1) for q, k, v in by_head], -1)
    key, value = key.float(), value.float()
    parts = query.float().split(max(1, WIDE_LOGITS // key.shape[1]), 1)
    return torch.cat([REFERENCE.attention(part, key, value, heads) for part in parts], 1).to(query.dtype)


class _WithOperations(nn.Module):
    def __init__(self, network: nn.Module, ops: Operations) -> None:
        super().__init__()
        self.network, self.ops = network, ops

    def forward(self, *inputs: Tensor) -> Outputs:
        return self.network(*inputs, ops=self.ops)


@contextmanager
def _quietly() -> Iterator[None]:
    with _exporting, warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        for logger in map(logging.getLogger, ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def export(network: nn.Module, spec: GraphSpec, examples: Sequence[Tensor], path: Path) -> None:
    """The weights go into a second file. Only the counts of rows and prompts stay open, where they vary."""
    network = on_device(network, torch.device("cpu"))
    if spec.upcast_attention:
        network = _WithOperations(network, replace(REFERENCE, attention=_wide_attention))
    batched = len(spec.buckets) > 1
    # The exporter would take a count of 1 for a constant.
    shapes = spec.shapes(examples, 3 if batched else spec.buckets[0], 2)
    inputs = tuple(torch.empty(shape, dtype=row.dtype) for shape, row in zip(shapes, examples, strict=True))
    varying = torch.export.ShapesCollection()
    for index, tensor in enumerate(inputs):
        axes = [0] * batched + [1] * (index in spec.prompted)
        varying[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with _quietly():
        try:
            traced = torch.export.export(network, inputs, dynamic_shapes=varying)
            program = torch.onnx.export(traced, opset_version=OPSET, verbose=False)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise EngineError(
                f"the {spec.name} cannot be exported ({cause}). Use ", Option("engine", "torch")
            ) from error
        assert program is not None
        program.save(path, external_data=True)
    del traced, program
    gc.collect()  # their cycles hold copies of the weights, and a build needs that memory
