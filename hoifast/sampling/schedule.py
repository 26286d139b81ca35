"""The samplers. diffusers picks the noise levels; each sampler is then one linear update a step.

With y = x_t / √ᾱ = x̂₀ + σ·ε, every step here is

    y_next = x̂₀ + σ_down·ε + σ_up·(fresh noise) + k·(x̂₀ − the previous x̂₀)
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import diffusers
import numpy as np
from numpy.typing import NDArray

from hoifast.errors import InputError
from hoifast.request import SamplerName

# What a scheduler config says about the model. The rest belongs to whichever sampler it was saved with.
MODEL_KEYS = {
    "beta_end",
    "beta_schedule",
    "beta_start",
    "num_train_timesteps",
    "prediction_type",
    "rescale_betas_zero_snr",
    "set_alpha_to_one",
    "steps_offset",
    "timestep_spacing",
    "trained_betas",
}


@dataclass(frozen=True, eq=False)
class Schedule:
    timesteps: NDArray[np.float64]  # [steps]
    sigmas: NDArray[np.float64]  # [steps]: the noise level at which a step starts
    targets: NDArray[np.float64]  # [steps]: and the one at which it ends
    predicts_velocity: bool
    ancestral: bool = False
    multistep: bool = False
    start_scale: float = 1.0  # the first x_t is this times the noise

    def inverted(self) -> Self:
        """The same DDIM steps from the image up to the noise."""
        return replace(
            self, timesteps=self.timesteps[::-1], sigmas=self.targets[::-1], targets=self.sigmas[::-1]
        )

    def last(self, steps: int) -> Self:
        """Its last `steps` steps."""
        tail = slice(len(self.timesteps) - steps, None)
        return replace(
            self, timesteps=self.timesteps[tail], sigmas=self.sigmas[tail], targets=self.targets[tail]
        )

    def coefficients(self) -> dict[str, NDArray[np.float64] | float]:
        """The fields of `Coefficients` that belong to the sampler."""
        sigma, target = self.sigmas, self.targets
        signal, next_signal = (1 + sigma**2) ** -0.5, (1 + target**2) ** -0.5
        down = target**2 / sigma if self.ancestral else target
        up = np.sqrt(target**2 - down**2)
        k = np.zeros_like(sigma)
        if self.multistep:  # DPM++ 2M; its first and last steps are of first order
            h = np.log(sigma[:-1] / target[:-1])
            k[1:-1] = (1 - target / sigma)[1:-1] * h[1:] / (2 * h[:-1])
        return {
            "signal": signal,
            "noise": sigma * signal,
            "from_output": signal if self.predicts_velocity else 1.0,
            "from_latent": sigma * signal if self.predicts_velocity else 0.0,
            "of_clean": next_signal * (1 + k),
            "of_epsilon": next_signal * down,
            "of_previous": -next_signal * k,
            "of_step_noise": next_signal * up,
        }


def make_schedule(config: Mapping[str, Any], sampler: SamplerName, steps: int) -> Schedule:
    kind = {
        "ddim": "DDIMScheduler",
        "ddpm": "DDPMScheduler",
        "euler": "EulerDiscreteScheduler",
        "euler-a": "EulerAncestralDiscreteScheduler",
    }.get(sampler, "DPMSolverMultistepScheduler")
    unused = set() if sampler == "ddim" else {"set_alpha_to_one"}
    options = {key: config[key] for key in (MODEL_KEYS - unused) & config.keys()}
    if sampler == "dpm++2m-karras":
        options["use_karras_sigmas"] = True
    scheduler = getattr(diffusers, kind)(**options)
    prediction = scheduler.config.prediction_type
    if prediction not in ("epsilon", "v_prediction"):
        raise InputError(f"this checkpoint predicts {prediction!r}: use one that predicts epsilon or v")
    scheduler.set_timesteps(steps)
    timesteps = scheduler.timesteps.double().numpy()

    if sampler in ("ddim", "ddpm"):
        alphas = scheduler.alphas_cumprod.double().numpy().clip(2**-24)  # a zero-SNR schedule ends at 0
        levels = np.sqrt((1 - alphas) / alphas)
        now = timesteps.astype(int)
        # DDIM steps back by a fixed stride, which is not always the next timestep.
        then = now - len(alphas) // steps if sampler == "ddim" else np.append(now[1:], -1)
        last = levels[0] if sampler == "ddim" and not scheduler.config.set_alpha_to_one else 0.0
        sigmas, targets = levels[now], np.where(then >= 0, levels[then], last)
    else:
        levels = scheduler.sigmas.double().numpy()
        sigmas, targets = levels[:-1], levels[1:]
    euler = sampler.startswith("euler")  # diffusers' Euler samplers start y, not x_t, from the noise
    return Schedule(
        timesteps,
        sigmas,
        targets,
        predicts_velocity=prediction == "v_prediction",
        ancestral=sampler in ("ddpm", "euler-a"),
        multistep=sampler.startswith("dpm"),
        start_scale=float(scheduler.init_noise_sigma) / np.hypot(1, sigmas[0]) if euler else 1.0,
    )
