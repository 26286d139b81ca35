"""Reads a located checkpoint into diffusers' and transformers' networks."""

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from hoifast.errors import InputError
from hoifast.loading import single_file
from hoifast.loading.adapter import Adapter
from hoifast.loading.embeddings import Triggers, add_embeddings, triggers_of
from hoifast.loading.files import read_json
from hoifast.loading.layout import INDEX, SCHEDULER
from hoifast.loading.lora import merge_lora
from hoifast.loading.pretrained import load_part, quietly, stored_dtype
from hoifast.loading.source import Lora, Part, Source
from hoifast_engines.errors import one_line


@dataclass(frozen=True)
class Checkpoint:
    """As loaded, the networks are on the CPU and in evaluation mode, and need no gradients."""

    unet: UNet2DConditionModel
    vae: AutoencoderKL
    text_encoder: CLIPTextModel
    tokenizer: CLIPTokenizer
    scheduler_config: dict[str, Any]
    controlnet: ControlNetModel | None = None
    text_encoder_2: CLIPTextModelWithProjection | None = None  # SDXL's
    tokenizer_2: CLIPTokenizer | None = None
    zero_empty_negative: bool = False  # SDXL was trained with zeros in place of an empty prompt
    triggers: Triggers = field(default_factory=dict)
    lora_scales: Mapping[str, float] = field(default_factory=dict)  # of the merged ones, by name
    latent_size: tuple[int, int] | None = None  # (width, height), if the model's own is not a square

    @classmethod
    def of(cls, pipeline: Any) -> Self:
        """A diffusers pipeline's own modules, shared and unchanged."""
        second = getattr(pipeline, "text_encoder_2", None)
        return cls(
            pipeline.unet,
            pipeline.vae,
            pipeline.text_encoder,
            pipeline.tokenizer,
            dict(pipeline.scheduler.config),
            text_encoder_2=second,
            tokenizer_2=getattr(pipeline, "tokenizer_2", None),
            zero_empty_negative=pipeline.config.get("force_zeros_for_empty_prompt", False),
            triggers=triggers_of(pipeline.tokenizer),
        )

    @property
    def clips(self) -> list[tuple[CLIPTokenizer, Any]]:
        """Each text encoder, after its tokenizer."""
        pairs = [(self.tokenizer, self.text_encoder), (self.tokenizer_2, self.text_encoder_2)]
        return [(tokenizer, encoder) for tokenizer, encoder in pairs if tokenizer and encoder]


def load_checkpoint(
    source: Source,
    loras: Sequence[Lora] = (),
    adapter: Adapter | None = None,
    *,
    embeddings: Sequence[Path] = (),
    dtype: torch.dtype = torch.float32,
) -> Checkpoint:
    """`dtype` is the one that the networks will run in. They come in fp32, or in less where nothing is lost.

    SDXL's U-Net and text encoders take `dtype` itself, to save 7 GB.
    """
    is_sd2_file = source.single_file is not None and source.single_file.version == 2
    probed = is_sd2_file and not source.inpainting and not source.configs_chosen

    def held_in(part: Part) -> torch.dtype:
        if source.text_encoder_2 or dtype == torch.float32:
            return dtype
        return torch.float16 if stored_dtype(part) == torch.float16 and not probed else torch.float32

    channels = 9 if source.inpainting else 4
    checkpoint = Checkpoint(
        _load(UNet2DConditionModel, source.unet, held_in(source.unet), in_channels=channels),
        _load(AutoencoderKL, source.vae, torch.float32),
        _load(CLIPTextModel, source.text_encoder, held_in(source.text_encoder)),
        _load_tokenizer(source.configs / "tokenizer"),
        read_json(source.configs / SCHEDULER) | (source.single_file.schedule if source.single_file else {}),
        controlnet=adapter and load_part(ControlNetModel, adapter.controlnet),
        lora_scales={lora.name: lora.scale for lora in loras},
    )
    if source.text_encoder_2:
        checkpoint = replace(
            checkpoint,
            text_encoder_2=_load(CLIPTextModelWithProjection, source.text_encoder_2, dtype),
            tokenizer_2=_load_tokenizer(source.configs / "tokenizer_2"),
            zero_empty_negative=read_json(source.configs / INDEX).get("force_zeros_for_empty_prompt", True),
        )
    for tokenizer, encoder in checkpoint.clips:  # a length that is not stated is unbounded
        tokenizer.model_max_length = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    checkpoint = _with_corrected_configs(checkpoint)
    if probed:
        _settle_sd2(checkpoint, source)

    gc.collect()  # diffusers' loader leaves a cycle that holds the weights, and lowering could not free them
    encoders = [encoder for _, encoder in checkpoint.clips]
    for lora in [*loras, *([adapter.lora] if adapter and adapter.lora else [])]:
        merge_lora(lora, checkpoint.unet, *encoders)
    return replace(checkpoint, triggers=add_embeddings(encoders, embeddings, loras))


def _load(kind: Any, part: Part, dtype: torch.dtype, **config: Any) -> Any:
    return single_file.load(kind, part, dtype, **config) if part.single_file else load_part(kind, part, dtype)


def _load_tokenizer(folder: Path) -> CLIPTokenizer:
    try:
        return CLIPTokenizer.from_pretrained(folder, local_files_only=True)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        cause = one_line(error)
        raise InputError(f"{folder} holds no CLIP tokenizer ({cause}); download or copy it again") from error


def _with_corrected_configs(checkpoint: Checkpoint) -> Checkpoint:
    """diffusers' pipeline mends the `sample_size` and `steps_offset` of old folders as it is made."""
    unet, vae, schedule = checkpoint.unet, checkpoint.vae, checkpoint.scheduler_config
    if checkpoint.text_encoder_2 is None:
        with quietly():
            scheduler = DDIMScheduler(steps_offset=schedule.get("steps_offset", 0))
            StableDiffusionPipeline(
                vae, checkpoint.text_encoder, checkpoint.tokenizer, unet, scheduler, None, None
            )
        schedule = schedule | {"steps_offset": scheduler.config.steps_offset}
    size = unet.config.sample_size or vae.config.sample_size // 2 ** (len(vae.config.block_out_channels) - 1)
    height, width = (size, size) if isinstance(size, int) else size
    unet.register_to_config(sample_size=math.isqrt(height * width))
    return replace(
        checkpoint, scheduler_config=schedule, latent_size=None if width == height else (width, height)
    )


def _settle_sd2(checkpoint: Checkpoint, source: Source) -> None:
    """SD 2's two models have the same keys and shapes: one predicts ε at 512 px, the other v at 768."""
    unet, schedule = checkpoint.unet, checkpoint.scheduler_config
    if source.single_file and "prediction_type" not in source.single_file.schedule:
        ids = checkpoint.tokenizer([""], padding="max_length", return_tensors="pt").input_ids
        context = checkpoint.text_encoder(ids).last_hidden_state
        schedule["prediction_type"] = single_file.probe_prediction(source.path, unet, context)
    if schedule["prediction_type"] == "v_prediction":
        unet.register_to_config(sample_size=unet.config.sample_size * 768 // 512, upcast_attention=True)
