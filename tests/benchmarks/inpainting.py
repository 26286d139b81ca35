"""The inpainting workload, and its baseline: GeCHO on diffusers, with stored attention matrices."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import ControlNetModel, DDPMScheduler
from PIL import Image

from tests.benchmarks import files
from tests.benchmarks.stock import Calling
from tests.support.adapters import random_controlnet, write_adapter
from tests.support.checkpoints import SD2_INPAINT, random_pipeline
from tests.support.plain_gecho import StoringAttention, cross_attentions, mask_from, token_positions

SMALL = files.SMALL | {
    "unet": files.SMALL["unet"]
    | {
        "in_channels": 9,
        "block_out_channels": [32, 64, 128],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    }
}


def write_models(folder, full):
    """The adapter has no LoRA: once merged, it would cost neither side anything."""
    base = random_pipeline(SD2_INPAINT if full else SMALL, safety="passes")
    controlnet = random_controlnet(base.unet.config, (16, 32, 96, 256) if full else (8, 16, 32, 64))
    write_adapter(folder / "adapter", base.unet, torch.nn.Module.half(controlnet), rank=0)
    files.save_halved(base, folder / "model")


def models(workload):
    """The folders of the checkpoint and of its adapter."""
    folder = files.once(workload.beside("inpainting"), partial(write_models, full=workload.full))
    return folder / "model", folder / "adapter"


def steps(workload):
    return 45 if workload.steps == 50 else workload.steps  # each method's usual number


def photo_and_mask(workload):
    """At the model's size, so that neither side crops."""
    colours = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    mask = Image.new("L", (8, 8))
    mask.paste(255, (1, 1, 7, 8))
    size = (workload.size,) * 2
    return Image.fromarray(colours).resize(size), mask.resize(size, Image.Resampling.NEAREST)


def steered_unet_of(pipeline, adapter):
    unet = pipeline.unet
    controlnet = ControlNetModel.from_pretrained(adapter / "controlnet", dtype=unet.dtype).to(unet.device)
    storing = [StoringAttention() for _ in cross_attentions(unet, 1)]
    for layer, processor in zip(cross_attentions(unet, 1), storing, strict=True):
        layer.set_processor(processor)

    def predict(x, known, t, contexts, names, masks, strength):
        down, middle = controlnet(x, t, names, masks.expand(-1, 3, -1, -1), return_dict=False)
        # Guess mode's scales, from 0.1 to 1. diffusers takes them from `logspace`, which OpenVINO lacks.
        scaled = (10 ** (k / len(down) - 1) * strength * each for k, each in enumerate((*down, middle)))
        *down, middle = (torch.cat([torch.zeros_like(each), each]) for each in scaled)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        (outputs,) = unet(
            torch.cat([x, known], 1).repeat(2, 1, 1, 1), t, contexts, **residuals, return_dict=False
        )
        return outputs, torch.stack([each.stored.chunk(2)[1] for each in storing]).float().mean((0, 2))

    return Calling(predict, unet, controlnet)


class InpaintingBaseline:
    def __init__(self, networks, adapter):
        self.networks = networks
        self.predict = networks.network("steered-unet", partial(steered_unet_of, adapter=adapter))

    @torch.no_grad()
    def inpaint(self, photos, masks, prompts, names, steps, seeds):
        """One batch with Token-Attention. The photos and the masks are of the model's size."""
        networks, pipeline, device = self.networks, self.networks.pipeline, self.networks.device
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        pixels = networks.pixels(photos)
        holes = torch.from_numpy(np.stack(masks) > 127).to(device, torch.float32)[:, None]
        side = pipeline.unet.config.sample_size

        def noise():
            return torch.stack([torch.randn(4, side, side, generator=each) for each in generators]).to(device)

        x, (mean, deviation) = noise(), networks.posterior(pixels * (1 - holes))
        known = torch.cat([F.interpolate(holes, side), mean + deviation * noise()], 1)
        contexts, things = torch.cat(networks.prompts(prompts)), networks.prompts(names)[1]
        chosen = torch.zeros(len(prompts), contexts.shape[1])
        for row, (prompt, name) in enumerate(zip(prompts, names, strict=True)):
            chosen[row, token_positions(pipeline.tokenizer, prompt, name)] = 1
        chosen, places = chosen.to(device), torch.zeros_like(holes)
        scheduler = DDPMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        scheduler.set_timesteps(steps)
        strengths = torch.tensor([0] + [0.9] * (steps - 1), device=device).view(-1, 1, 1, 1, 1)
        for t, timestep, strength in zip(
            scheduler.timesteps,
            scheduler.timesteps.to(device, torch.float32)[:, None],
            strengths,
            strict=True,
        ):
            outputs, stored = self.predict(x, known, timestep, contexts, things, places, strength)
            attention = (stored * chosen[:, None]).sum(-1)
            places = mask_from(attention.view(-1, side // 2, side // 2), holes)
            unconditional, conditional = outputs.chunk(2)
            x = scheduler.step(
                unconditional + 7.5 * (conditional - unconditional), t, x, generators
            ).prev_sample
        return [Image.composite(*each) for each in zip(networks.images(x), photos, masks, strict=True)]
