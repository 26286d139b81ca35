"""The `pipeline` sampler: a diffusers scheduler of any kind takes the steps, in place of the fused update."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor


class Solver:
    """One pass over one image. `generator` is rewound to `position`, so every pass gets the same noise."""

    def __init__(
        self, scheduler: Any, steps: int, noise: Tensor, generator: torch.Generator, position: Tensor
    ) -> None:
        self.scheduler = copy.deepcopy(scheduler)
        self.scheduler.set_timesteps(steps)
        generator.set_state(position)
        stochastic = "generator" in inspect.signature(scheduler.step).parameters
        self.options = {"generator": generator} if stochastic else {}
        self.timesteps = list(self.scheduler.timesteps)
        self.outputs: list[Tensor] = []  # those that it has stepped by
        self._move_to(noise.permute(2, 0, 1)[None].contiguous() * self.scheduler.init_noise_sigma)

    def step(self, output: Tensor) -> Tensor:
        """From the guided output [h, w, C] at `latent` to the next `latent`."""
        self.outputs.append(output)
        output = output.permute(2, 0, 1)[None].to(self.sample)
        self._move_to(self.scheduler.step(output, self.timesteps.pop(0), self.sample, **self.options)[0])
        return self.latent

    def _move_to(self, sample: Tensor) -> None:
        self.sample = sample
        scaled = self.scheduler.scale_model_input(sample, self.timesteps[0]) if self.timesteps else sample
        self.latent = scaled[0].permute(1, 2, 0).float().contiguous()  # as the U-Net gets it
