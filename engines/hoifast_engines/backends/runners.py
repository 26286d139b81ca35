"""Two ways to call a network on a batch that is given row by row."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Rows = Sequence[Tensor] | Tensor
Outputs = tuple[Tensor, ...]
Network = Callable[..., Outputs]
Plan = Callable[[], Outputs]  # runs on the buffers it was made for; the next run may overwrite its outputs
Runner = Callable[..., Outputs]  # takes `Rows`; each output is [rows, ...] and the caller's to keep


def eager(network: Network) -> Runner:
    def run(*inputs: Rows) -> Outputs:
        return network(*(rows if isinstance(rows, Tensor) else torch.stack(list(rows)) for rows in inputs))

    return run


def split_into_buckets(rows: int, buckets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields (rows taken, bucket). Any but the smallest is padded only if it is three quarters full."""
    while rows:
        bucket = max((size for size in buckets if 3 * size <= 4 * rows), default=min(buckets))
        yield min(rows, bucket), bucket
        rows -= min(rows, bucket)


class StaticRunner:
    """For back ends that need fixed shapes and addresses. It keeps the `limit` most recently used plans."""

    def __init__(self, make_plan: Callable[[list[Tensor]], Plan], buckets: Sequence[int], limit: int) -> None:
        self.make_plan, self.buckets, self.limit = make_plan, buckets, limit
        self.plans: OrderedDict[tuple[object, ...], tuple[list[Tensor], Plan]] = OrderedDict()

    def __call__(self, *inputs: Rows) -> Outputs:
        parts, start = [], 0
        for count, bucket in split_into_buckets(len(inputs[0]), self.buckets):
            buffers, plan = self._plan(bucket, [rows[0] for rows in inputs])
            for rows, buffer in zip(inputs, buffers, strict=True):
                torch.stack(list(rows[start : start + count]), out=buffer[:count])
            parts.append(tuple(output[:count].clone() for output in plan()))
            start += count
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))

    def _plan(self, bucket: int, examples: list[Tensor]) -> tuple[list[Tensor], Plan]:
        key = (bucket, *((row.shape, row.dtype) for row in examples))
        if key not in self.plans:
            buffers = [row.new_zeros(bucket, *row.shape) for row in examples]
            self.plans[key] = buffers, self.make_plan(buffers)
            if len(self.plans) > self.limit:  # after, not before: a CUDA graph pool dies with its last graph
                self.plans.popitem(last=False)
        self.plans.move_to_end(key)
        return self.plans[key]
