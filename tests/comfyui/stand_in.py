"""The few calls that the nodes make into ComfyUI, over a diffusers pipeline. Sampling is Euler's."""

import importlib.util
import sys
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace as Module

import numpy as np
import torch
import torch.nn.functional as F

NODES = Path(__file__).parents[2] / "comfyui"


class Interrupted(BaseException):
    """Cancel was pressed."""


class SD15:
    """The latent format of SD 1 and 2."""


@dataclass
class Model:
    """A patcher, its model and its schedule in one. A latent is x₀ + σ·ε."""

    pipe: object
    model_options: dict = field(default_factory=dict)
    evaluations: list = field(default_factory=list)

    def __post_init__(self):
        self.model_sampling, self.sigmas = self, (1 / self.pipe.scheduler.alphas_cumprod - 1).sqrt()

    def clone(self):
        return replace(self, model_options=dict(self.model_options))

    def get_model_object(self, name):
        return {"latent_format": SD15()}[name]

    def set_model_sampler_post_cfg_function(self, function, disable_cfg1_optimization=False):
        functions = [*self.model_options.get("sampler_post_cfg_function", []), function]
        self.model_options |= {"sampler_post_cfg_function": functions, "both": disable_cfg1_optimization}

    def percent_to_sigma(self, percent):
        return np.interp(999 * (1 - percent), range(1000), self.sigmas)

    def noise_scaling(self, sigma, noise, latent_image):
        return latent_image + sigma.view(-1, 1, 1, 1) * noise

    def denoised(self, latents, sigma, conditioning):
        self.evaluations.append(latents.shape)
        ((text, _),), scale = conditioning, (1 + sigma**2) ** -0.5
        timestep = (self.sigmas - sigma).abs().argmin()
        output = self.pipe.unet(latents * scale, timestep, text.expand(len(latents), -1, -1)).sample
        if self.pipe.scheduler.config.prediction_type == "v_prediction":
            return scale**2 * latents - scale * sigma * output
        return latents - sigma * output


@dataclass
class Vae:
    pipe: object

    def spacial_compression_encode(self):
        return 8


def conditioning(pipe, prompt, **extras):
    return [[pipe.encode_prompt(prompt, "cpu", 1, False)[0], extras]]


def calc_cond_batch(model, conditionings, latents, sigma, model_options):
    return [model.denoised(latents, sigma[0], each) for each in conditionings]


def common_ksampler(
    model, seed, steps, cfg, sampler_name, scheduler, positive, negative, latent, denoise=1.0
):
    total, known = int(steps / denoise), latent["samples"]
    sigmas = [model.sigmas[999 - 1000 * k // total] for k in range(total - steps, total)] + [0]
    noise = torch.randn(known.shape, generator=torch.Generator().manual_seed(seed))
    x = known + noise * (sigmas[0] if denoise < 1 else (1 + sigmas[0] ** 2).sqrt())
    free = F.interpolate(latent.get("noise_mask", torch.ones(1, 1, 1, 1)), x.shape[2:], mode="bilinear")
    for sigma, following in pairwise(sigmas):
        seen = torch.lerp(known + sigma * noise, x, free)
        uncond = negative if cfg != 1 or model.model_options.get("both") else None
        plain, prompted = (
            model.denoised(seen, sigma, each) if each else 0 * x for each in (uncond, positive)
        )
        step = {"model": model, "model_options": model.model_options, "uncond": uncond, "input": seen}
        step |= {"sigma": sigma.expand(len(x)), "uncond_denoised": plain}
        denoised = plain + cfg * (prompted - plain)
        for function in model.model_options.get("sampler_post_cfg_function", []):
            denoised = function(step | {"denoised": denoised})
        x = torch.lerp(torch.lerp(known, denoised, free), x, following / sigma)
    return ({"samples": x},)


class InpaintModelConditioning:
    def encode(self, positive, negative, pixels, vae, mask):
        network = vae.pipe.vae
        samples = (
            network.encode(pixels.movedim(-1, 1) * 2 - 1).latent_dist.mean * network.config.scaling_factor
        )
        return positive, negative, {"samples": samples, "noise_mask": mask[:, None]}


class VAEDecode:
    def decode(self, vae, samples):
        network = vae.pipe.vae
        images = network.decode(samples["samples"] / network.config.scaling_factor).sample
        return ((images / 2 + 0.5).clamp(0, 1).movedim(1, -1),)


class KSampler:
    @staticmethod
    def INPUT_TYPES():
        kinds = {"model": "MODEL", "seed": "INT", "steps": "INT", "cfg": "FLOAT"}
        kinds |= {"sampler_name": ["euler", "dpmpp_2m"], "scheduler": ["simple", "karras"]}
        kinds |= {"positive": "CONDITIONING", "negative": "CONDITIONING", "latent_image": "LATENT"}
        kinds |= {"denoise": "FLOAT"}
        options = {name: {"tooltip": name, "control_after_generate": name == "seed"} for name in kinds}
        return {"required": {name: (kind, options[name]) for name, kind in kinds.items()}}


def load_nodes(folder, models):
    """Imports the nodes by their path, as ComfyUI does."""
    folders = {}
    management = Module(
        throw_exception_if_processing_interrupted=lambda: None,
        get_torch_device=lambda: torch.device("cpu"),
        free_memory=lambda needed, device: None,
    )
    sys.modules |= {
        "comfy": Module(model_management=management),
        "comfy.latent_formats": Module(SD15=SD15),
        "comfy.samplers": Module(calc_cond_batch=calc_cond_batch),
        "comfy.utils": Module(ProgressBar=lambda total: Module(update=lambda done: None)),
        "folder_paths": Module(
            models_dir=str(models),
            add_model_folder_path=folders.__setitem__,
            get_filename_list=lambda kind: sorted(each.name for each in Path(folders[kind]).glob("*")),
            get_full_path_or_raise=lambda kind, name: str(Path(folders[kind], name)),
        ),
        "nodes": sys.modules[__name__],
    }
    spec = importlib.util.spec_from_file_location("hoifast_nodes", Path(folder, "__init__.py"))
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
