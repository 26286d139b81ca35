"""Tensors that say `cuda:0`, and CUDA's rules for operations on them."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from tests.simulated_cuda import memory, timeline
from tests.simulated_cuda.timeline import CUDA, tensors_in

aten, CPU = torch.ops.aten, torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their results, or their results' sizes.
WAITING = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "nms",
}
generators = []  # the device's


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, requires_grad=None):
        if requires_grad is not None:  # accelerate takes a parameter's type for `Parameter`
            return torch.nn.Parameter(host, requires_grad)
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        self.allocation, self.host = memory.allocate(host), host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({tuple(self.shape)}, {self.dtype})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        return self.clone()

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()


def _to_host(value):
    if isinstance(value, OnDevice):
        return value.host
    if type(value) in (list, tuple):
        return type(value)(map(_to_host, value))
    if isinstance(value, dict):
        return {name: _to_host(each) for name, each in value.items() if name != "pin_memory"}
    return CPU if isinstance(value, torch.device) and value.type == "cuda" else value


def _to_device(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_to_device, value))
    return OnDevice(value) if isinstance(value, torch.Tensor) else value


def as_kernel(reference):
    """One launch, which computes with `reference` and ignores the real kernel's tiles."""

    def kernel(*args, tiles=None, **kwargs):
        if not all(isinstance(each, OnDevice) for each in tensors_in((args, kwargs))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        args, kwargs = _to_host((args, kwargs))
        with timeline.on_the_host():
            return _to_device(timeline.launch(partial(reference, *args, **kwargs), (args, kwargs)))

    return kernel


def _cudnn_convolution(x, weight, padding, stride, dilation, groups, benchmark, *_):
    if x.dtype != weight.dtype:
        raise RuntimeError("the input and the weight differ in dtype")
    timeline.counts["cuDNN searches"] += benchmark
    return F.conv2d(x.float(), weight.float(), None, stride, padding, dilation, groups).to(x.dtype)


@cache
def _is_composite(func):
    composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return composite and func.overloadpacket is not aten.item


@cache
def _is_view(func):
    aliases = (each.alias_info for each in func._schema.returns)
    return func is aten._unsafe_view.default or any(alias and not alias.is_write for alias in aliases)


def _apply_rules(func, args, kwargs, tensors, ends_on_device):
    """Raises where CUDA would, and waits where it would."""
    packet = func.overloadpacket
    if packet in (aten._to_copy, aten.copy_):
        if ends_on_device != isinstance(args[packet is aten.copy_], OnDevice):
            timeline.wait_for(kind="uploads" if ends_on_device else "waits")
    elif packet in INDEXING:
        indices = tensors_in(args[1])
        if not isinstance(args[0], OnDevice) and any(
            isinstance(each, OnDevice) and each.ndim for each in indices
        ):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if len(args) > 2 and args[2].ndim and isinstance(args[2], OnDevice) != isinstance(args[0], OnDevice):
            raise RuntimeError(f"Expected all tensors to be on the same device ({func})")
        if any(each.dtype == torch.bool or not isinstance(each, OnDevice) for each in indices):
            timeline.wait_for()
    elif any(isinstance(each, OnDevice) for each in tensors):
        strays = [each for each in tensors if not isinstance(each, OnDevice) and each.numel()]
        if any(each.ndim or packet in (aten.cat, aten.stack) for each in strays):  # a lone scalar may stay
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({func})"
            )
    if packet.__name__ in WAITING:
        timeline.wait_for()
    if (generator := kwargs.get("generator")) and all(generator._cdata != each._cdata for each in generators):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _dispatch(func, args, kwargs):
    tensors, target = tensors_in((args, kwargs)), kwargs.get("device")
    if target is None and func.overloadpacket is aten.to:
        target = next((each for each in args if isinstance(each, torch.device)), None)
    on_device = [each for each in tensors if isinstance(each, OnDevice)]
    ends_on_device = bool(on_device) if target is None else torch.device(target).type == "cuda"
    if not (on_device or ends_on_device):
        return func(*args, **kwargs)
    if _is_composite(func):  # such operations arrive whole under inference mode
        with Dispatch():
            return func.decompose(*args, **kwargs)
    if func is aten.copy_.default:
        ends_on_device = isinstance(args[0], OnDevice)
    _apply_rules(func, args, kwargs, tensors, ends_on_device)

    function = _cudnn_convolution if func is aten.cudnn_convolution.default else func
    call = partial(function, *_to_host(args), **_to_host(kwargs))
    outputs = call() if _is_view(func) else timeline.launch(call, _to_host(on_device))
    if (
        ends_on_device
        and func.overloadpacket in (aten._to_copy, aten.copy_)
        and len(on_device) < len(tensors)
    ):
        timeline.current_stream().synchronize()  # an upload waits for itself

    if func._schema.is_mutable and func._schema.returns and func._schema.returns[0].alias_info:
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, OnDevice(outputs))
        return kwargs.get("out", args[0])
    if not ends_on_device:
        return outputs
    inference = on_device[0].is_inference() if _is_view(func) else torch.is_inference_mode_enabled()
    if inference == torch.is_inference_mode_enabled():
        return _to_device(outputs)
    with torch.inference_mode(inference):
        return _to_device(outputs)


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value differ in dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    with torch.autocast("cuda", enabled=False):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


class Functions(TorchFunctionMode):
    """Stands in for the functions that would ask the driver before they reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("query")
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") and not torch.is_tensor(first):
            return func(*args, **kwargs | {"device": CPU}).to(kwargs["device"])
        if func is torch.tensor and type(first) is list and any(isinstance(each, OnDevice) for each in first):
            return func([each.cpu() for each in first], **kwargs)
        if func is torch.Tensor.pin_memory:
            return first
        if not isinstance(first, OnDevice):
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", first.dtype)).to(CUDA)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(
                torch.tensor(each, dtype=None if each else torch.long) if isinstance(each, list) else each
                for each in parts
            )
            values = (each if torch.is_tensor(each) else first.new_full((), each) for each in args[2:])
            return func(first, index, *values)
        return func(*args, **kwargs)
