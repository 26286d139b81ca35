"""value · GELU(gate), where [value, gate] = x·Wᵀ + b, as the epilogue of the matmul. GELU is exact."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hoifast_kernels import hardware
from hoifast_kernels.language import Candidates, cdiv, jit, tl


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


DEFAULT_TILES = Tiles(128, 64, 8, 3)
OTHER_TILES = Tiles(64, 64, 4, 4), Tiles(128, 64, 4, 3), Tiles(128, 128, 8, 3)


def reference(x: Tensor, weight: Tensor, bias: Tensor, appended: Tensor | None = None) -> Tensor:
    """[..., K] to [..., N], with `weight` [2N, K]. `appended` [..., K] adds its K columns to the result."""
    value, gate = F.linear(x, weight, bias).chunk(2, -1)
    gated = value * F.gelu(gate)
    return gated if appended is None else torch.cat([gated, appended], -1)


@jit
def _tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A tile of a [rows, K] matrix, zero beyond its edges. `matrix` is a TMA descriptor or a pointer."""
    if TMA:
        tile = matrix.load([row, column])
    else:
        i = (row + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        k = column + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(matrix + i * K + k, (i < rows) & (k < K), 0.0)
    return tile


@jit
def _geglu(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    appended: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    m0, n0 = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
    value = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    gate = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k0 in range(0, K, BLOCK_K):
        a = _tile(x, m0, k0, rows, K, BLOCK_M, BLOCK_K, TMA)
        to_value = _tile(weight, n0, k0, 2 * N, K, BLOCK_N, BLOCK_K, TMA)
        to_gate = _tile(weight, N + n0, k0, 2 * N, K, BLOCK_N, BLOCK_K, TMA)
        value = tl.dot(a, tl.trans(to_value), value, input_precision="ieee")
        gate = tl.dot(a, tl.trans(to_gate), gate, input_precision="ieee")
    m = (m0 + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    n = n0 + tl.arange(0, BLOCK_N)[None, :]
    value += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    gate += tl.load(bias + N + n, n < N, 0.0).to(tl.float32)
    y = value * gate * 0.5 * (1.0 + tl.erf(gate * 0.7071067811865476))
    if appended is None:
        tl.store(out + m * N + n, y, (m < rows) & (n < N))
    else:
        tl.store(out + m * (N + K) + n, y, (m < rows) & (n < N))
        for start in range(n0, K, across * BLOCK_N):
            k = start + tl.arange(0, BLOCK_N)[None, :]
            inside = (m < rows) & (k < K)
            tl.store(out + m * (N + K) + N + k, tl.load(appended + m * K + k, inside), inside)


def fused(
    x: Tensor, weight: Tensor, bias: Tensor, appended: Tensor | None = None, *, tiles: Tiles = DEFAULT_TILES
) -> Tensor:
    from triton.tools.tensor_descriptor import TensorDescriptor

    n, k = len(weight) // 2, weight.shape[1]
    rows = x.reshape(-1, k).contiguous()
    out = x.new_empty(*x.shape[:-1], n if appended is None else n + k)
    block_k = 128 // x.element_size()
    tma = hardware.has_tma(x.device) and k * x.element_size() % 16 == 0
    _geglu[(cdiv(len(rows), tiles.rows) * cdiv(n, tiles.columns),)](
        TensorDescriptor.from_tensor(rows, [tiles.rows, block_k]) if tma else rows,
        TensorDescriptor.from_tensor(weight, [tiles.columns, block_k]) if tma else weight,
        bias,
        None if appended is None else appended.contiguous(),
        out,
        len(rows),
        N=n,
        K=k,
        BLOCK_M=tiles.rows,
        BLOCK_N=tiles.columns,
        BLOCK_K=block_k,
        TMA=tma,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def candidates(x: Tensor, *_: object) -> Candidates:
    tiled = OTHER_TILES if x.element_size() == 2 else ()  # fp32 has no tensor cores here, and would spill
    return {"cuBLAS": reference, **{str(tiles): partial(fused, tiles=tiles) for tiles in tiled}}
