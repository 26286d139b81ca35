"""Sample images for TensorBoard, from diffusers' pipeline at the paper's sampling settings."""

from typing import Any

import torch
from diffusers import DDPMScheduler, StableDiffusionControlNetInpaintPipeline
from torch import Tensor, nn

from hoifast.errors import InputError
from hoifast.loading.safety import SafetyChecker
from hoifast.training.draws import Views, filled, keys_at
from hoifast.training.trainer import Trainer

SAMPLES = 4
PAPER = {"num_inference_steps": 45, "guidance_scale": 7.5, "controlnet_conditioning_scale": 0.9}


class Previewer:
    def __init__(self, trainer: Trainer, safety: SafetyChecker | None) -> None:
        self.trainer, self.prompts, self.safety = trainer, trainer.objective.prompts, safety
        self.pipeline = StableDiffusionControlNetInpaintPipeline(
            vae=trainer.batches.vae,
            text_encoder=None,
            tokenizer=None,
            unet=trainer.denoiser.unet,
            controlnet=trainer.denoiser.controlnet,
            scheduler=DDPMScheduler.from_config(trainer.objective.scheduler.config),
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

    def sheet(self) -> Tensor:
        """[3, 2·S, N·S]: above, what the networks are given, with the condition light; below, the result.

        It always has the same examples and noise, so that only the weights differ from one sheet to the next.
        """
        viewer = self.trainer.batches.viewer
        views = viewer[keys_at(range(SAMPLES), viewer.seed, len(viewer.examples.items))]
        if isinstance(views, InputError):
            raise views
        size = views.pixels.shape[1]
        given = views.pixels.permute(0, 3, 1, 2).masked_fill(filled(views.boxes[:, 1:], size), 127)
        given = given.masked_fill(filled(views.boxes[:, :1], size), 230)
        return torch.cat(torch.cat([given, self.inpaint(views)], dim=2).unbind(), dim=2)
