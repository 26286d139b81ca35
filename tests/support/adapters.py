"""Random inpainting checkpoints and adapters, written by diffusers and peft themselves."""

import copy

import pytest
import torch
from diffusers import ControlNetModel, DDPMScheduler, StableDiffusionControlNetInpaintPipeline

from hoifast.loading.adapter import MANIFEST, Manifest, architecture
from tests.support.checkpoints import TINY, perturbed, random_pipeline

# Attention at three levels, as in Stable Diffusion, for 128×128 images.
TINY_INPAINT = TINY | {
    "unet": TINY["unet"]
    | {
        "sample_size": 16,
        "in_channels": 9,
        "block_out_channels": [16, 16, 32, 32],
        "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
        "use_linear_projection": True,
    }
}


def random_controlnet(unet_config, embedding=(4, 4, 8, 8)):
    config = {**unet_config, "in_channels": 4, "conditioning_embedding_out_channels": embedding}
    controlnet = ControlNetModel.from_config({k: v for k, v in config.items() if not k.startswith("_")})
    for layer in controlnet.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    return perturbed(controlnet)


def write_adapter(folder, unet, controlnet, *, rank=2):
    """Returns `unet` with the adapter's LoRA merged into a copy of it. With no rank there is no LoRA."""
    controlnet.save_pretrained(folder / "controlnet")
    manifest = Manifest(base_model="random", architecture=architecture(unet.config))
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    if not rank:
        return unet
    peft = pytest.importorskip("peft")
    targets = r".*resnets\.\d+\.conv[12]"
    config = peft.LoraConfig(r=rank, lora_alpha=rank / 2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(unet), config)
    adapted.save_pretrained(folder / "lora")
    return adapted.merge_and_unload().requires_grad_(False)


def stock_inpainting(base, unet, controlnet):
    scheduler = DDPMScheduler.from_config(base.scheduler.config, clip_sample=False)
    parts = base.components | {"unet": unet, "scheduler": scheduler, "controlnet": controlnet}
    pipeline = StableDiffusionControlNetInpaintPipeline(**parts, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="session")
def tiny_inpainting(tmp_path_factory):
    """The checkpoint's folder, the adapter's, and the diffusers pipeline that they amount to."""
    folder, base = tmp_path_factory.mktemp("inpainting"), random_pipeline(TINY_INPAINT)
    base.save_pretrained(folder / "model")
    controlnet = random_controlnet(base.unet.config)
    unet = write_adapter(folder / "adapter", base.unet, controlnet)
    return folder / "model", folder / "adapter", stock_inpainting(base, unet, controlnet)
