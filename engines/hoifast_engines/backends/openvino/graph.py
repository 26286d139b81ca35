"""Turns a PyTorch function into an OpenVINO graph, by calling it once on tensors that hold no data.

Each ATen operation on such a tensor adds a node. Operations on weights alone simply run. No large weight is
copied: it becomes an input of the graph, bound to PyTorch's own memory, so every graph shares it.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hoifast_engines.backends.openvino.library import opset, ov
from hoifast_engines.backends.runners import Network

aten = torch.ops.aten
TYPES = {torch.float32: ov.Type.f32, torch.bfloat16: ov.Type.bf16, torch.int32: ov.Type.i32}
DTYPES = {kind.get_type_name(): dtype for dtype, kind in TYPES.items()}
BOUND_ELEMENTS = 2**16  # OpenVINO repacks a constant for its kernels, which is a copy for each graph
Node = Any


def shared(tensor: Tensor) -> Any:
    """An OpenVINO tensor on the same memory, which must be contiguous."""
    array = (tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return ov.Tensor(array, ov.Shape(list(tensor.shape)), TYPES[tensor.dtype])


def storage_of(tensor: Tensor) -> int:
    """An address that all views of a tensor have in common."""
    return tensor.untyped_storage().data_ptr()


class Graph:
    """`model` takes the inputs and then `weights`, and gives `outputs`: their shapes and types.

    `changing` has the `storage_of` each weight that is bound whatever its size, since it may change in place.
    """

    def __init__(self, network: Network, inputs: Sequence[Tensor], changing: Container[int] = ()) -> None:
        self._changing = changing
        self.weights: list[Tensor] = []
        self._parameters: list[Node] = []
        self._bound: dict[Hashable, tuple[Node, Tensor]] = {}
        with torch.inference_mode():  # in which `linear` and the norms arrive whole
            outputs = network(*(Symbol(self, self._parameter(x.shape, x.dtype)) for x in inputs))
        self.outputs = [(output.shape, output.dtype) for output in outputs]
        self.model = ov.Model(self.node(outputs), self._parameters)

    def node(self, value: Any) -> Any:
        """An operation's argument, with a node for each tensor in it."""
        if isinstance(value, list | tuple):
            return [self.node(each) for each in value]
        if isinstance(value, Symbol):
            return value.node
        if not isinstance(value, Tensor):
            return value
        changes = storage_of(value) in self._changing
        if not changes and (value.numel() < BOUND_ELEMENTS or value.ndim == 4):
            return ov.op.Constant(shared(value.contiguous()), shared_memory=False).output(0)
        if not value.is_contiguous() and value.mT.is_contiguous():
            return _transpose(self.node(value.mT), -1, -2).output(0)
        place = value.data_ptr(), value.shape, value.stride()
        if place not in self._bound:
            self.weights.append(value if changes else value.contiguous())  # a copy would go stale
            # One length is left open, or OpenVINO would also fill a buffer of its own for the input.
            bound = opset.reshape(
                self._parameter([-1, *value.shape[1:]], value.dtype), _ints(value.shape), False
            )
            self._bound[place] = bound.output(0), value  # kept, so that its address is not used again
        return self._bound[place][0]

    def _parameter(self, shape: Sequence[int], dtype: torch.dtype) -> Node:
        self._parameters.append(opset.parameter(list(shape), TYPES[dtype]))
        return self._parameters[-1].output(0)


class Symbol(Tensor):
    """A tensor that has a node in place of data."""

    graph: Graph
    node: Node
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, graph: Graph, node: Node) -> "Symbol":
        node = node.output(0) if isinstance(node, ov.Node) else node
        dtype = DTYPES[node.element_type.get_type_name()]
        symbol = Tensor._make_wrapper_subclass(cls, list(node.shape), dtype=dtype, device=torch.device("cpu"))
        symbol.graph, symbol.node = graph, node
        return symbol

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (rule := RULES.get(func.overloadpacket)) is None:
            if (result := func.decompose(*args, **kwargs)) is NotImplemented:
                raise NotImplementedError(f"{func} has no OpenVINO form")
            return result
        flat = (each for value in args for each in (value if isinstance(value, list) else [value]))
        graph = next(each.graph for each in flat if isinstance(each, Symbol))
        result = rule(*graph.node(args), **{name: graph.node(value) for name, value in kwargs.items()})
        return [Symbol(graph, node) for node in result] if isinstance(result, list) else Symbol(graph, result)


def _ints(values: Any) -> Node:
    return opset.constant(np.array(values, np.int64))


def _type(x: Node) -> Any:
    return x.get_element_type()


def _cast(x: Node | float, kind: Any) -> Node:
    if isinstance(x, int | float):
        x = opset.constant(np.float32(x))
    return x if _type(x) == kind else opset.convert(x, kind)


def _elementwise(operation: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    """With PyTorch's promotion: fp32 wins over bf16, and a Python number takes the tensor's type."""

    def rule(x: Node, y: Node | float) -> Node:
        kind = _type(x) if isinstance(y, int | float) or _type(y) == _type(x) else ov.Type.f32
        return operation(_cast(x, kind), _cast(y, kind))

    return rule


_add, _multiply = _elementwise(opset.add), _elementwise(opset.multiply)


def _reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if list(shape) == list(x.shape) else opset.reshape(x, _ints(shape), False)


def _permute(x: Node, axes: Sequence[int]) -> Node:
    return opset.transpose(x, _ints([axis % len(axes) for axis in axes]))


def _transpose(x: Node, first: int = 0, second: int = 1) -> Node:
    axes = list(range(len(x.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return _permute(x, axes)


def _slice(x: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    bounds = slice(start, end, step).indices(list(x.shape)[axis])
    if bounds == (0, list(x.shape)[axis], 1):
        return x
    return opset.slice(x, *(_ints([each]) for each in (*bounds, axis)))


def _split(x: Node, size: int, axis: int = 0) -> list[Node]:
    length = list(x.shape)[axis]
    sizes = [min(size, length - start) for start in range(0, length, size)]
    return opset.variadic_split(x, _ints(axis), _ints(sizes)).outputs()


def _expand(x: Node, shape: Sequence[int], implicit: bool = False) -> Node:
    return opset.broadcast(x, _ints([1 if size == -1 else size for size in shape]), None, "BIDIRECTIONAL")


def _pad(x: Node, sizes: Sequence[int], value: float = 0) -> Node:
    before, after = ([0] * (len(x.shape) - len(sizes) // 2) + list(sizes[side::2])[::-1] for side in (0, 1))
    return opset.pad(x, _ints(before), _ints(after), "constant", _cast(value, _type(x)))


def _nearest(x: Node, size: Sequence[int], *scales: Any) -> Node:
    for axis, new in enumerate(size, 2):
        x = opset.gather(x, _ints(np.arange(new) * x.shape[axis] // new), _ints(axis))
    return x


def _linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    y = opset.matmul(x, weight, False, True)
    return y if bias is None else _add(y, bias)


def _convolution(
    x: Node, weight: Node, bias: None = None, stride: Any = (1, 1), padding: Any = (0, 0)
) -> Node:
    return opset.convolution(x, weight, stride, padding, padding, (1, 1))


def _layer_norm(x: Node, shape: Any, weight: None = None, bias: None = None, eps: float = 1e-5) -> Node:
    return opset.mvn(x, _ints([len(x.shape) - 1]), True, eps, "inside_sqrt")


def _to(x: Node, dtype: torch.dtype | None = None, **layout: Any) -> Node:
    return x if dtype is None else _cast(x, TYPES[dtype])


RULES: dict[Any, Callable[..., Any]] = {
    aten.add: _add,
    aten.sub: _elementwise(opset.subtract),
    aten.mul: _multiply,
    aten.addcmul: lambda x, y, z: _add(x, _multiply(y, z)),
    aten.clamp: lambda x, low, high: opset.clamp(x, low, high),
    aten.exp: opset.exp,
    aten.rsqrt: lambda x: opset.power(x, _cast(-0.5, _type(x))),
    aten.silu: lambda x: opset.swish(x, _cast(1, _type(x))),
    aten.gelu: lambda x: opset.gelu(x, "ERF"),
    aten.softmax: opset.softmax,
    aten.mean: lambda x, axes, keep=False: opset.reduce_mean(x, _ints(axes), keep),
    aten.sum: lambda x, axes, keep=False: opset.reduce_sum(x, _ints(axes), keep),
    aten.linear: _linear,
    aten.matmul: lambda x, y: opset.matmul(x, y, False, False),
    aten.conv2d: _convolution,
    aten.layer_norm: _layer_norm,
    aten.scaled_dot_product_attention: lambda q, k, v: opset.scaled_dot_product_attention(q, k, v),
    aten.view: _reshape,
    aten.reshape: _reshape,
    aten._unsafe_view: _reshape,
    aten.unsqueeze: lambda x, axis: opset.unsqueeze(x, _ints([axis])),
    aten.permute: _permute,
    aten.transpose: _transpose,
    aten.expand: _expand,
    aten.slice: _slice,
    aten.select: lambda x, axis, index: opset.gather(x, _ints(index % x.shape[axis]), _ints(axis)),
    aten.index_select: lambda x, axis, indices: opset.gather(x, indices, _ints(axis)),
    aten.split: _split,
    aten.cat: lambda parts, axis=0: opset.concat(parts, axis),
    aten.stack: lambda parts, axis=0: opset.concat([opset.unsqueeze(x, _ints([axis])) for x in parts], axis),
    aten.constant_pad_nd: _pad,
    aten.upsample_nearest2d: _nearest,
    aten._to_copy: _to,
    aten.alias: lambda x: x,
}
