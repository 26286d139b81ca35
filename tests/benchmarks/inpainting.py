"""The inpainting workload, and its peer: GeCHO on compiled diffusers, with stored attention matrices."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import ControlNetModel, DDPMScheduler
from PIL import Image

from hoifast import Pipeline
from tests.benchmarks import files
from tests.benchmarks.stock import StockNetworks, autotuning
from tests.benchmarks.workload import HALF
from tests.support.adapters import random_controlnet, write_adapter
from tests.support.checkpoints import SD2_INPAINT, random_pipeline
from tests.support.compare import DEVICE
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
    path = workload.checkpoint.with_name(f"{workload.checkpoint.name}-inpainting")
    folder = files.once(path, partial(write_models, full=workload.full))
    return folder / "model", folder / "adapter"


def steps(workload):
    return 45 if workload.full else workload.steps


def load_pipeline(workload, engine):
    model, adapter = models(workload)
    return Pipeline.load(model, adapter=adapter, engine=engine, device=DEVICE)


def photo_and_mask(workload):
    """At the model's size, so that neither side crops."""
    colours = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    mask = Image.new("L", (8, 8))
    mask.paste(255, (1, 1, 7, 8))
    size = (workload.size,) * 2
    return Image.fromarray(colours).resize(size), mask.resize(size, Image.Resampling.NEAREST)


class InpaintingPeer:
    def __init__(self, model, adapter, device=DEVICE, dtype=HALF, *, compiled=True):
        self.networks = networks = StockNetworks(model, device, dtype, compiled=compiled)
        self.pipeline, unet = networks.pipeline, networks.pipeline.unet
        controlnet = ControlNetModel.from_pretrained(adapter / "controlnet", dtype=dtype)
        controlnet = controlnet.to(device, memory_format=networks.layout).requires_grad_(False)
        storing = [StoringAttention() for _ in cross_attentions(unet, 1)]
        for layer, processor in zip(cross_attentions(unet, 1), storing, strict=True):
            layer.set_processor(processor)

        def predict(x, known, t, contexts, names, masks, strength):
            down, middle = controlnet(
                x, t, names, masks.expand(-1, 3, -1, -1), guess_mode=True, return_dict=False
            )
            *down, middle = (torch.cat([torch.zeros_like(each), strength * each]) for each in (*down, middle))
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            (outputs,) = unet(
                torch.cat([x, known], 1).repeat(2, 1, 1, 1), t, contexts, **residuals, return_dict=False
            )
            return outputs, torch.stack([each.stored[len(x) :] for each in storing])

        self.predict = (
            torch.compile(predict, mode="reduce-overhead", fullgraph=True, dynamic=False)
            if compiled
            else predict
        )

    @torch.no_grad()
    def inpaint(self, photos, masks, prompts, names, steps, seeds):
        """One batch with Token-Attention. The photos and the masks are of the model's size."""
        networks, pipeline, vae = self.networks, self.pipeline, self.pipeline.vae
        device, dtype = networks.device, networks.dtype
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        pixels = pipeline.image_processor.preprocess(photos).to(device)
        holes = torch.from_numpy(np.stack(masks) > 127).to(device, torch.float32)[:, None]
        cells = pipeline.unet.config.sample_size

        def noise():
            return torch.stack([torch.randn(4, cells, cells, generator=each) for each in generators]).to(
                device
            )

        x, posterior = noise(), vae.encode((pixels * (1 - holes)).to(dtype)).latent_dist
        masked = (posterior.mean + posterior.std * noise()) * vae.config.scaling_factor
        known = torch.cat([F.interpolate(holes, cells), masked], 1).to(dtype)
        contexts, things = torch.cat(networks.prompts(prompts)), networks.prompts(names)[1]
        chosen = torch.zeros(len(prompts), contexts.shape[1])
        for row, (prompt, name) in enumerate(zip(prompts, names, strict=True)):
            chosen[row, token_positions(pipeline.tokenizer, prompt, name)] = 1
        chosen, places = chosen.to(device), torch.zeros_like(holes)
        scheduler = DDPMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        scheduler.set_timesteps(steps)
        strengths = torch.tensor([0] + [0.9] * (steps - 1)).to(device, dtype)
        for t, timestep, strength in zip(
            scheduler.timesteps, scheduler.timesteps.to(device), strengths, strict=True
        ):
            torch.compiler.cudagraph_mark_step_begin()
            with autotuning(networks.compiled):
                inputs = x.to(dtype), known, timestep, contexts, things, places.to(dtype), strength
                outputs, stored = self.predict(*inputs)
            attention = (stored.float().mean((0, 2)) * chosen[:, None]).sum(-1)
            places = mask_from(attention.view(-1, cells // 2, cells // 2), holes)
            unconditional, conditional = outputs.float().chunk(2)
            x = scheduler.step(
                unconditional + 7.5 * (conditional - unconditional), t, x, generators
            ).prev_sample
        return [Image.composite(*each) for each in zip(networks.images(x), photos, masks, strict=True)]


@pytest.fixture
def inpainters(contenders):
    """By case: a `Pipeline` for an engine, and the peer for "compiled". One is loaded at a time."""
    workload = contenders.workload

    def get(case):
        if case == "compiled":
            return contenders.only("inpainting peer", lambda: InpaintingPeer(*models(workload)))
        contenders.skip_if_unusable(case)
        return contenders.only(f"inpainting {case}", lambda: load_pipeline(workload, case))

    return get
