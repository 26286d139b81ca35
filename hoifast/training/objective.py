"""The denoising loss."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from torch import Tensor, nn

from hoifast.errors import InputError
from hoifast.training.batches import Batch, Prompts, normal
from hoifast.training.draws import Stream, filled, randomness
from hoifast.training.settings import Recipe


class Objective:
    """The mean squared error in what the base predicts: the noise, or v."""

    def __init__(self, schedule: dict[str, Any], prompts: Prompts, size: int, recipe: Recipe) -> None:
        self.scheduler = DDPMScheduler.from_config(schedule | {"clip_sample": False})
        self.prompts, self.size, self.batch_size, self.seed = prompts, size, recipe.batch_size, recipe.seed
        if (kind := self.scheduler.config.prediction_type) not in ("epsilon", "v_prediction"):
            raise InputError(f"the model predicts {kind}: use one that predicts epsilon or v")

    def draw(self, positions: range) -> tuple[list[int], list[int]]:
        """Timesteps, and the noise's seeds.

        Example k of an update takes its timestep from the k-th of equal strata. The examples are shuffled,
        so each one's is uniform, and the gradient is steadier than with independent draws.
        """
        span, timesteps, seeds = self.scheduler.config.num_train_timesteps, [], []
        for position in positions:
            rng = randomness(self.seed, Stream.NOISE, position)
            timesteps.append(int(position % self.batch_size * span + rng.integers(span)) // self.batch_size)
            seeds.append(int(rng.integers(2**63)))
        return timesteps, seeds

    def __call__(self, denoiser: nn.Module, batch: Batch, positions: range) -> Tensor:
        latents, (steps, seeds) = batch.latents.float(), self.draw(positions)
        timesteps = torch.tensor(steps).to(latents.device, non_blocking=True)
        noise = normal(latents.shape[1:], seeds, latents.device)
        condition = filled(batch.condition, self.size).expand(-1, 3, -1, -1)
        prediction = denoiser(
            self.scheduler.add_noise(latents, noise, timesteps),
            timesteps,
            batch.context.float(),
            self.prompts(batch.captions),
            self.prompts(batch.objects),
            condition.to(latents.dtype, memory_format=torch.channels_last),
        )
        if self.scheduler.config.prediction_type == "epsilon":
            return F.mse_loss(prediction.float(), noise)
        return F.mse_loss(prediction.float(), self.scheduler.get_velocity(latents, noise, timesteps))
