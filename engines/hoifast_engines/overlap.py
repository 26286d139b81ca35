"""Runs a guided step's conditional evaluation on a second stream, where the GPU found that faster.

The degraded latents are made from the unconditional evaluation alone, and a small batch leaves part of a
large GPU idle. Against that, the two halves of a pair no longer share their first layers.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from hoifast_engines import tuning
from hoifast_engines.backends.cuda_graphs import GraphCapturer
from hoifast_engines.backends.pytorch import Backend, TritonBackend
from hoifast_engines.backends.runners import Network, Rows, Runner

MOST_ROWS = 2
SECOND_STREAM = "second stream"

Evaluate = Callable[[Tensor, Rows, Rows], AbstractContextManager[Tensor]]


class GuidancePairs:
    """`with pairs(latents, times, contexts) as outputs:` is the U-Net's runner, for a step with more to do.

    Inside the block, only the unconditional half `outputs[:, 0]` has its values.
    """

    def __init__(self, backend: Backend, network: Network, runner: Runner) -> None:
        self.backend, self.network, self.runner = backend, network, runner

    def __call__(self, latents: Tensor, times: Rows, contexts: Rows) -> AbstractContextManager[Tensor]:
        if isinstance(self.backend, TritonBackend) and len(latents) <= MOST_ROWS and len(contexts[0]) == 2:
            key = tuning.signature("guided step", latents, times[0], contexts[0])
            if (
                self.backend.tuner.choose(key, partial(self._contest, latents, times, contexts))
                == SECOND_STREAM
            ):
                return self._overlapped(self._second_runner, latents, times, contexts)
        return self._together(latents, times, contexts)

    @contextmanager
    def _together(self, latents: Tensor, times: Rows, contexts: Rows) -> Iterator[Tensor]:
        yield self.runner(latents, times, contexts)[0]

    @contextmanager
    def _overlapped(self, second: Runner, latents: Tensor, times: Rows, contexts: Rows) -> Iterator[Tensor]:
        # Each stream waits for the other before it reads, or reuses, memory that the other has touched.
        main, side = torch.cuda.current_stream(), self._stream
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                (conditional,) = second(latents, times, [pair[1:] for pair in contexts])
            outputs = self.runner(latents, times, [pair[:1] for pair in contexts])[0].repeat(1, 2, 1, 1, 1)
            yield outputs
        finally:
            main.wait_stream(side)
        outputs[:, 1:] = conditional

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _second_runner(self) -> Runner:
        return self._new_runner()

    def _new_runner(self) -> Runner:
        """With buffers, a memory pool and a cuBLAS workspace of its own."""
        assert isinstance(self.backend, TritonBackend)
        return self.backend.graphed(self.network, GraphCapturer(priority=-1))

    def _contest(self, latents: Tensor, times: Rows, contexts: Rows) -> tuning.Choice:
        latents, pairs = tuning.noise_like(latents, torch.stack(list(contexts)))

        def step(evaluate: Evaluate) -> Tensor:
            with evaluate(latents, times, pairs) as outputs:
                degraded = torch.cat([latents + 0.1 * outputs[:, 0], latents - 0.1 * outputs[:, 0]])
                (predictions,) = self.runner(degraded, [*times] * 2, [*pairs[:, :1]] * 2)
            return torch.cat([outputs.flatten(), predictions.flatten()])

        ways: dict[str, Evaluate] = {
            tuning.DEFAULT: self._together,
            SECOND_STREAM: partial(self._overlapped, self._new_runner()),
        }
        calls = {name: partial(step, way) for name, way in ways.items()}
        tolerance = 5 * tuning.TOLERANCE[pairs.dtype]  # of a whole network, whose kernels vary with the batch
        return tuning.contest(
            calls, calls[tuning.DEFAULT](), tolerance, partial(tuning.microseconds, milliseconds=300)
        )
