"""Runs a checkpoint's safety checker on images that are still on the device."""

import threading
from functools import partial

import torch
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker, cosine_distance
from safetensors import safe_open
from torch import Tensor, nn
from transformers import CLIPImageProcessor
from transformers.models.clip.modeling_clip import CLIPEncoderLayer

from hoifast.loading.files import read_json
from hoifast.loading.layout import PREPROCESSOR
from hoifast.loading.pretrained import count_parameters, load_part, stored_dtype
from hoifast.loading.source import Part, Source
from hoifast_engines.host import trim_heap
from hoifast_engines.memory import placement


class CheckerNetwork(StableDiffusionSafetyChecker):
    _supports_sdpa = True  # its only attention is CLIP's, which does


class SafetyChecker:
    def __init__(self, model: CheckerNetwork, preprocessor: CLIPImageProcessor) -> None:
        self.model, self.preprocessor, self._lock = model, preprocessor, threading.Lock()

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[bool]:
        """Whether each of the uint8 images [N, 3, H, W] is flagged."""
        model, images = self.model, images.to(self.model.device)
        batch = self.preprocessor(images, input_data_format="channels_first", return_tensors="pt")
        with self._lock:  # its layers may come and go
            embeds = model.visual_projection(model.vision_model(batch.pixel_values).pooler_output)

        def near(concepts: Tensor, thresholds: Tensor, margin: Tensor | float) -> Tensor:
            excess = cosine_distance(embeds.float(), concepts.float()) - thresholds.float() + margin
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
    model = load_part(CheckerNetwork, part, stored_dtype(part) or torch.float32)
    if device.type == "cpu":
        _leave_layers_on_disk(model, part)
    else:
        model.to(device)
    for network in model.vision_model, model.visual_projection:  # the concepts and thresholds stay exact
        network.to(dtype)
    preprocessor = CLIPImageProcessor.from_dict(read_json(part.config.parents[1] / PREPROCESSOR))
    return SafetyChecker(model, preprocessor)


def _leave_layers_on_disk(model: CheckerNetwork, part: Part) -> None:
    """Each is read for its turn. Beside a CPU's sampling that takes no time, and it saves 0.6 to 1.2 GB."""
    files = [safe_open(path, "pt", backend="pread") for path in part.weights if path.suffix == ".safetensors"]
    stored = {key.partition(".layers.")[2]: (file, key) for file in files for key in file.offset_keys()}

    def read(index: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        places = {name: stored[f"{index}.{name}"] for name in layer.state_dict()}
        weights = {name: file.get_tensor(key).to(inputs[0].dtype) for name, (file, key) in places.items()}
        layer.load_state_dict(weights, assign=True)

    def drop(layer: nn.Module, *_: object) -> None:
        layer.to("meta")
        trim_heap()

    for index, layer in enumerate(each for each in model.modules() if isinstance(each, CLIPEncoderLayer)):
        layer.register_forward_pre_hook(partial(read, index))
        layer.register_forward_hook(drop)
        drop(layer)
