"""Runs a checkpoint's safety checker on images that are still on the device."""

import torch
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker, cosine_distance
from torch import Tensor
from transformers import CLIPImageProcessor

from hoifast.loading.files import read_json
from hoifast.loading.layout import PREPROCESSOR
from hoifast.loading.pretrained import count_parameters, load_part
from hoifast.loading.source import Part, Source
from hoifast_engines.memory import placement


class CheckerNetwork(StableDiffusionSafetyChecker):
    _supports_sdpa = True  # its only attention is CLIP's, which does
    _keep_in_fp32_modules_strict = ["concept_embeds", "special_care_embeds"]  # noqa: RUF012  # and thresholds


class SafetyChecker:
    def __init__(self, model: CheckerNetwork, preprocessor: CLIPImageProcessor) -> None:
        self.model = model
        self.preprocessor = preprocessor

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[bool]:
        """Whether each of the uint8 images [N, 3, H, W] is flagged."""
        model, images = self.model, images.to(self.model.device)
        batch = self.preprocessor(images, input_data_format="channels_first", return_tensors="pt")
        embeds = model.visual_projection(model.vision_model(batch.pixel_values.to(model.dtype)).pooler_output)

        def near(concepts: Tensor, thresholds: Tensor, margin: Tensor | float) -> Tensor:
            excess = cosine_distance(embeds.float(), concepts) - thresholds + margin  # [N, concepts]
            return (excess.round(decimals=3) > 0).any(dim=1)

        # Nearness to a concept that needs special care lowers every other threshold by 0.01.
        special = near(model.special_care_embeds, model.special_care_embeds_weights, 0.0)
        return near(model.concept_embeds, model.concept_embeds_weights, 0.01 * special[:, None]).tolist()


def load_safety_checker(
    source: Source, device: torch.device | str, dtype: torch.dtype
) -> SafetyChecker | None:
    """None if the checkpoint declares no checker, or was located without it."""
    return None if source.safety_checker is None else load_checker(source.safety_checker, device, dtype)


def load_checker(part: Part, device: torch.device | str, dtype: torch.dtype) -> SafetyChecker:
    device, dtype = placement(count_parameters(part), torch.device(device), dtype)
    preprocessor = CLIPImageProcessor.from_dict(read_json(part.config.parents[1] / PREPROCESSOR))
    return SafetyChecker(load_part(CheckerNetwork, part, dtype).to(device), preprocessor)
