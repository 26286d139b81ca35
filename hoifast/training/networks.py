"""The U-Net with its ControlNet, arranged so that only one stage's parameters are trainable."""

from types import SimpleNamespace

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from diffusers.configuration_utils import FrozenDict
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from hoifast.training.settings import LoraRecipe

RESNET_CONVOLUTIONS = r".*\.resnets\.\d+\.(conv1|conv2|conv_shortcut)"


class ControlledUNet(nn.Module):
    def __init__(self, unet: UNet2DConditionModel, controlnet: ControlNetModel) -> None:
        super().__init__()
        self.unet, self.controlnet = unet, controlnet

    def forward(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        context: Tensor,
        caption: Tensor,
        name: Tensor,
        condition: Tensor,
    ) -> Tensor:
        # No input needs a gradient, so autograd records nothing before the first trainable parameter: in
        # stage 1 none of the U-Net's encoder, in stage 2 none of the ControlNet.
        down, mid = self.controlnet(noisy, timesteps, name, condition, return_dict=False)
        return self.unet(
            torch.cat([noisy, context], dim=1),
            timesteps,
            caption,
            down_block_additional_residuals=down,
            mid_block_additional_residual=mid,
        ).sample

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Frozen matrices are cast once, to what autocast would make of them at every step."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and not layer.weight.requires_grad:
                layer.to(dtype)
            if isinstance(layer, LoraLayer):
                layer.cast_input_dtype_enabled = False  # to fp32, which autocast would undo
        self.to(device).to(memory_format=torch.channels_last)
        self.eval()  # no dropout, so no hidden random state


def new_controlnet(unet: UNet2DConditionModel, embedding_channels: tuple[int, ...]) -> ControlNetModel:
    """A copy of the U-Net's encoder that takes the noisy latent alone. Its outputs start at zero."""
    channels = unet.config.out_channels
    shape = SimpleNamespace(config=FrozenDict(unet.config, in_channels=channels))
    controlnet = ControlNetModel.from_unet(
        shape, conditioning_embedding_out_channels=embedding_channels, load_weights_from_unet=False
    )
    weights = unet.state_dict()
    weights["conv_in.weight"] = weights["conv_in.weight"][:, :channels]
    controlnet.load_state_dict(weights, strict=False)

    # Under torch's default initialisation each of these layers shrinks the condition about threefold and
    # buries it under the biases. He initialisation keeps its size.
    embedding = controlnet.controlnet_cond_embedding
    for layer in embedding.conv_in, *embedding.blocks:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.bias)
    return controlnet


def add_lora(unet: UNet2DConditionModel, recipe: LoraRecipe) -> PeftModel:
    """Changes `unet` in place. What is returned knows how to save the LoRA."""
    config = LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules=RESNET_CONVOLUTIONS)
    return get_peft_model(unet, config)
