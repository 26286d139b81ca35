"""Sample images for TensorBoard, from diffusers' pipeline at the paper's sampling settings."""

from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionControlNetInpaintPipeline
from torch import Tensor, nn

from hoifast.loading.safety import SafetyChecker
from hoifast.training.batches import Prompts
from hoifast.training.draws import Views, filled
from hoifast.training.networks import ControlledUNet

PAPER = {"num_inference_steps": 45, "guidance_scale": 7.5, "controlnet_conditioning_scale": 0.9}


class Previewer:
    def __init__(
        self,
        denoiser: ControlledUNet,
        vae: AutoencoderKL,
        scheduler: DDPMScheduler,
        prompts: Prompts,
        safety: SafetyChecker | None = None,
    ) -> None:
        self.prompts, self.safety = prompts, safety
        self.pipeline = StableDiffusionControlNetInpaintPipeline(
            vae=vae,
            text_encoder=None,
            tokenizer=None,
            unet=denoiser.unet,
            controlnet=denoiser.controlnet,
            scheduler=DDPMScheduler.from_config(scheduler.config),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
        self.pipeline.set_progress_bar_config(disable=True)

    def inpaint(self, views: Views, **settings: Any) -> Tensor:
        """uint8 [N, 3, S, S]. An image that the safety checker flags is grey."""
        size, names = views.pixels.shape[1], self.prompts(views.objects)

        def own_prompt(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"encoder_hidden_states": names}  # the pipeline gives it the scene's

        with self.pipeline.controlnet.register_forward_pre_hook(own_prompt, with_kwargs=True):
            images = self.pipeline(
                prompt_embeds=self.prompts(views.captions),
                negative_prompt_embeds=self.prompts([""] * len(names)),
                image=views.pixels.permute(0, 3, 1, 2) / 255,
                mask_image=filled(views.boxes[:, 1:], size).float(),
                control_image=filled(views.boxes[:, :1], size).float().expand(-1, 3, -1, -1),
                height=size,
                width=size,
                guess_mode=True,
                generator=[torch.Generator().manual_seed(seed) for seed in views.seeds],
                output_type="pt",
                **PAPER | settings,
            ).images
        images = (images.float() * 255).round().byte()
        if self.safety:
            images[torch.tensor(self.safety(images))] = 127
        return images.cpu()

    def sheet(self, views: Views) -> Tensor:
        """[3, 2·S, N·S]: above, what the networks are given, with the condition light; below, the result."""
        size = views.pixels.shape[1]
        given = views.pixels.permute(0, 3, 1, 2).masked_fill(filled(views.boxes[:, 1:], size), 127)
        given = given.masked_fill(filled(views.boxes[:, :1], size), 230)
        return torch.cat(torch.cat([given, self.inpaint(views)], dim=2).unbind(), dim=2)
