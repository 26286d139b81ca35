"""Multi-head attention on [B, tokens, heads · size] tensors, which may be strided views of one product."""

import threading

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's kernel is the fastest at head size 40. The others take what it refuses, such as the VAE's 512.
_PREFERENCE = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_preference_lock = threading.Lock()  # torch's preference is process-wide: restore it in order


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def reference(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def fused(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    with _preference_lock, sdpa_kernel(_PREFERENCE, set_priority=True):
        return reference(query, key, value, heads)
