"""Reads a located checkpoint into diffusers' and transformers' networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from transformers import CLIPTextModel, CLIPTokenizer

from hoifast.errors import InputError
from hoifast.loading import single_file
from hoifast.loading.adapter import Adapter
from hoifast.loading.files import read_json
from hoifast.loading.layout import SCHEDULER
from hoifast.loading.lora import merge_lora
from hoifast.loading.networks import fill, read_weights, skeleton
from hoifast.loading.source import Lora, Source
from hoifast.loading.text import TextEncoder
from hoifast_engines.errors import one_line


@dataclass(frozen=True)
class Checkpoint:
    """The networks are on the CPU, in fp32 and in evaluation mode, and need no gradients."""

    unet: UNet2DConditionModel
    vae: AutoencoderKL
    text_encoder: CLIPTextModel
    tokenizer: CLIPTokenizer
    scheduler_config: dict[str, Any]
    controlnet: ControlNetModel | None = None


def load_checkpoint(source: Source, loras: Sequence[Lora] = (), adapter: Adapter | None = None) -> Checkpoint:
    unet = skeleton(UNet2DConditionModel, source.unet, in_channels=9 if source.inpainting else 4)
    vae = skeleton(AutoencoderKL, source.vae)
    text = skeleton(CLIPTextModel, source.text_encoder)
    parts = (source.unet, source.vae, source.text_encoder)
    family = source.family

    weights = (
        single_file.split(source.path, read_weights(source.unet), family, unet, vae, text)
        if family
        else map(read_weights, parts)
    )
    for network, tensors, part in zip((unet, vae, text), weights, parts, strict=True):
        fill(network, tensors, part)
    tokenizer = _load_tokenizer(source, text.config.max_position_embeddings)

    schedule = read_json(source.configs / SCHEDULER) | (single_file.stated_schedule(family) if family else {})
    if family and family.version == 2 and not source.inpainting and not source.configs_chosen:
        # SD 2's two models have the same keys and shapes: one predicts ε at 512 px, the other v at 768.
        if not family.prediction:
            context = TextEncoder(tokenizer, text, "cpu", torch.float32).encode([""])
            schedule["prediction_type"] = single_file.probe_prediction(source.path, unet, context)
        if schedule["prediction_type"] == "v_prediction":
            unet.register_to_config(sample_size=unet.config.sample_size * 768 // 512, upcast_attention=True)

    for lora in loras:
        merge_lora(lora, unet, text)
    controlnet = None
    if adapter is not None:
        controlnet = skeleton(ControlNetModel, adapter.controlnet)
        fill(controlnet, read_weights(adapter.controlnet), adapter.controlnet)
        if adapter.lora is not None:
            merge_lora(adapter.lora, unet, text)
    return Checkpoint(unet, vae, text, tokenizer, schedule, controlnet)


def _load_tokenizer(source: Source, positions: int) -> CLIPTokenizer:
    folder = source.configs / "tokenizer"
    try:
        tokenizer = CLIPTokenizer.from_pretrained(folder, local_files_only=True)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        cause = one_line(error)
        raise InputError(f"{folder} holds no CLIP tokenizer ({cause}); download or copy it again") from error
    tokenizer.model_max_length = min(tokenizer.model_max_length, positions)  # unbounded if it is not stated
    return tokenizer
