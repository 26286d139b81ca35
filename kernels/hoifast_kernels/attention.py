"""Multi-head attention on [B, tokens, heads · size] tensors, which may be strided views of one matmul."""

import threading
from functools import partial

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hoifast_kernels.language import Candidates

# Each takes what the one before it refuses, such as the VAE's head size of 512.
_PRECOMPILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_preference_lock = threading.Lock()  # torch's preference is process-wide: restore it in order


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def reference(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def fused(query: Tensor, key: Tensor, value: Tensor, heads: int, *, cudnn: bool = False) -> Tensor:
    """FlashAttention. cuDNN's kernel can be faster, but each process compiles it for each shape."""
    preference = [SDPBackend.CUDNN_ATTENTION] * cudnn + _PRECOMPILED
    with _preference_lock, sdpa_kernel(preference, set_priority=True):
        return reference(query, key, value, heads)


def candidates(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Candidates:
    return {"cuDNN": partial(fused, cudnn=True)} if query.element_size() == 2 else {}
