"""The samplers. diffusers picks the noise levels; each sampler is then one linear update a step.

With y = x_t / √ᾱ = x̂₀ + σ·ε, every step here is

    y_next = x̂₀ + σ_down·ε + σ_up·(fresh noise) + k·(x̂₀ − the previous x̂₀)

A latent consistency model's step has σ_down = 0, and first mixes a little of x_t into x̂₀.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import diffusers
import numpy as np
from numpy.typing import NDArray

from hoifast.errors import InputError
from hoifast.presets import ANCESTRAL
from hoifast.request import DISTILLED, SamplerName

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
LCM_KEYS = {"original_inference_steps", "timestep_scaling"}
_TRAILING = {"timestep_spacing": "trailing"}
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {  # diffusers' class and options for each sampler
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "dpm++2m": ("DPMSolverMultistepScheduler", {}),
    "dpm++2m-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "euler-trailing": ("EulerDiscreteScheduler", _TRAILING),
    "euler-a-trailing": ("EulerAncestralDiscreteScheduler", _TRAILING),
    "lcm": ("LCMScheduler", {}),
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
    consistency: float | None = None  # a latent consistency model's scaling of timesteps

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
        clean = 1 + k
        if self.consistency:  # c_out·x̂₀ + c_skip·x_t, with σ_data = 0.5
            scaled = self.consistency * self.timesteps
            skip = 0.25 / (scaled**2 + 0.25)
            clean, down, up = scaled / np.hypot(scaled, 0.5) + skip * signal, skip * sigma * signal, target
        return {
            "signal": signal,
            "noise": sigma * signal,
            "from_output": signal if self.predicts_velocity else 1.0,
            "from_latent": sigma * signal if self.predicts_velocity else 0.0,
            "of_clean": next_signal * clean,
            "of_epsilon": next_signal * down,
            "of_previous": -next_signal * k,
            "of_step_noise": next_signal * up,
        }


def distilled_sampler(config: Mapping[str, Any]) -> SamplerName | None:
    """The sampler of a model that was distilled to a few steps, if its scheduler is such a model's."""
    # Other models that start from the last timestep predict v.
    trailing = _TRAILING.items() <= config.items() and config.get("prediction_type", "epsilon") == "epsilon"
    trailing &= not any(config.get(f"use_{spacing}_sigmas") for spacing in ("karras", "exponential", "beta"))
    for sampler in DISTILLED:
        kind, options = SCHEDULERS[sampler]
        if config.get("_class_name") == kind and (trailing or not options):
            return sampler
    return None


def steps_at_strength(steps: int, strength: float) -> int:
    """How many of a schedule's last steps repaint a picture."""
    return max(1, int(steps * strength))


def most_steps(config: Mapping[str, Any], sampler: SamplerName) -> int:
    return config.get("original_inference_steps", 50) if sampler == "lcm" else 999


def has_zero_snr(config: Mapping[str, Any]) -> bool:
    """Whether the model's last timestep is pure noise (Lin et al., 2024), where its sampling must start."""
    return bool(config.get("rescale_betas_zero_snr")) and config.get("prediction_type") == "v_prediction"


def make_schedule(config: Mapping[str, Any], sampler: SamplerName, steps: int) -> Schedule:
    kind, options = SCHEDULERS[sampler]
    options = options | _TRAILING if has_zero_snr(config) else options
    keys = MODEL_KEYS if sampler == "ddim" else MODEL_KEYS - {"set_alpha_to_one"}
    keys = keys | LCM_KEYS if sampler == "lcm" else keys
    scheduler = getattr(diffusers, kind)(**{key: config[key] for key in keys & config.keys()} | options)
    velocity = _predicts_velocity(scheduler)
    if has_zero_snr(config) and "karras" in sampler:
        # Spaced from a nearly infinite σ, most steps would be spent on noise. Take the usual timesteps.
        usual = make_schedule({**config, "rescale_betas_zero_snr": False}, sampler, steps)
        plain = _noise_levels(scheduler.from_config(scheduler.config, rescale_betas_zero_snr=False))
        sigmas = np.interp(usual.sigmas, plain, _noise_levels(scheduler))
        return replace(usual, sigmas=sigmas, targets=np.append(sigmas[1:], 0))
    scheduler.set_timesteps(steps)
    timesteps = scheduler.timesteps.double().numpy()

    if sampler in ("ddim", "ddpm", "lcm"):
        levels, now = _noise_levels(scheduler), timesteps.astype(int)
        # DDIM steps back by a fixed stride, which is not always the next timestep.
        then = now - len(levels) // steps if sampler == "ddim" else np.append(now[1:], -1)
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
        predicts_velocity=velocity,
        ancestral=sampler in ANCESTRAL,
        multistep=sampler.startswith("dpm"),
        start_scale=float(scheduler.init_noise_sigma) / np.hypot(1, sigmas[0]) if euler else 1.0,
        consistency=scheduler.config.timestep_scaling if sampler == "lcm" else None,
    )


def schedule_of(scheduler: Any, steps: int) -> Schedule:
    """Where a diffusers scheduler evaluates the U-Net, which may be more often than `steps`."""
    scheduler = copy.deepcopy(scheduler)
    scheduler.set_timesteps(steps)
    timesteps, levels = scheduler.timesteps.double().numpy(), _noise_levels(scheduler)
    sigmas = np.interp(timesteps, np.arange(len(levels)), levels)
    return Schedule(timesteps, sigmas, np.append(sigmas[1:], 0), _predicts_velocity(scheduler))


def _noise_levels(scheduler: Any) -> NDArray[np.float64]:
    """σ at each training timestep."""
    alphas = scheduler.alphas_cumprod.double().cpu().numpy().clip(2**-24)  # a zero-SNR schedule ends at 0
    return np.sqrt((1 - alphas) / alphas)


def _predicts_velocity(scheduler: Any) -> bool:
    if (prediction := scheduler.config.prediction_type) not in ("epsilon", "v_prediction"):
        raise InputError(f"this checkpoint predicts {prediction!r}: use one that predicts epsilon or v")
    return prediction == "v_prediction"
