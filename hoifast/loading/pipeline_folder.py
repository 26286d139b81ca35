"""Loads a transformer family, such as FLUX or SD 3, as diffusers' own pipeline."""

import logging
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from hoifast.errors import InputError, needs_extra
from hoifast.loading.files import read_json
from hoifast.loading.layout import INDEX, WholePipeline, components
from hoifast.loading.source import Lora, Part
from hoifast_engines.errors import one_line


def locate_pipeline(place: Path | str, half: bool = False) -> Path | None:
    """The model's folder, downloaded if need be. None if the model is of no transformer family."""
    if isinstance(place, Path):
        index = place / INDEX
    else:
        from hoifast.loading import hub  # 0.4 s of imports that a local model does without

        index = hub.index_of(place)
    if not index.is_file() or "transformer" not in (stated := read_json(index)):
        return None
    from diffusers.pipelines import auto_pipeline as auto

    drafting, inpainting = auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING, auto.AUTO_INPAINT_PIPELINES_MAPPING
    families = drafting.keys() & inpainting.keys()
    if (kind := stated.get("_class_name")) not in [drafting[family].__name__ for family in families]:
        raise InputError(
            f"{place} is a {kind}: use a family that diffusers can both generate and inpaint with"
        )
    if isinstance(place, Path):
        WholePipeline().files_in(place)
        return place
    return hub.fetch(place, WholePipeline(half=half))


def load_pipeline(folder: Path, loras: Sequence[Lora], dtype: Any) -> Any:
    """On the CPU. Part by part, so that no weight is made up and none of the folder's code is run."""
    import diffusers
    import torch
    import transformers

    from hoifast.loading.pretrained import load_pretrained, must_fit, quietly

    index, files = read_json(folder / INDEX), WholePipeline().files_in(folder)
    parts: dict[str, Any] = {name: None for name, entry in index.items() if isinstance(entry, list)}
    for name, (library, class_name) in components(str(folder), index).items():
        weights = tuple(file for file in files if file.parent.name == name and file.suffix == ".safetensors")
        part = Part(folder / name / "config.json", weights or (folder / name,))
        with must_fit(part), quietly():
            kind = getattr(diffusers if library == "diffusers" else transformers, class_name)
            if issubclass(kind, torch.nn.Module):
                options = {"variant": part.variant, "low_cpu_mem_usage": True}  # or FLUX takes 24 GB more
                parts[name] = load_pretrained(kind, folder / name, dtype, **options)
            else:
                parts[name] = kind.from_pretrained(
                    folder / name, local_files_only=True, trust_remote_code=False
                )
    with quietly():  # with every part given, it reads only the pipeline's own settings
        pipeline = getattr(diffusers, index["_class_name"]).from_pretrained(folder, **parts)
        for lora in loras:
            _merge(lora, pipeline)
    return pipeline


def _merge(lora: Lora, pipeline: Any) -> None:
    """diffusers only warns of the tensors that it leaves out, so a warning refuses the file."""
    needs_extra("train", "peft")
    logger, heard = logging.getLogger("diffusers"), BufferingHandler(capacity=10_000)
    handlers, logger.handlers = logger.handlers, [heard]
    logger.setLevel(logging.WARNING)
    try:
        pipeline.load_lora_weights(lora.path.parent, weight_name=lora.path.name, use_safetensors=True)
        faults = [
            text for record in heard.buffer if not (text := record.getMessage()).startswith("No LoRA keys")
        ]
        if faults or not any(pipeline.get_list_adapters().values()):
            raise ValueError(faults[0] if faults else "it changes none of the model's layers")
        pipeline.fuse_lora(
            lora_scale=lora.scale, safe_fusing=True, components=list(pipeline.get_list_adapters())
        )
        pipeline.unload_lora_weights()
    except Exception as error:  # whatever diffusers' converters make of keys that they do not know
        raise InputError(
            f"the LoRA {lora.path} does not fit a {type(pipeline).__name__} ({one_line(error)}); "
            "use a plain LoRA that was made for this model's family"
        ) from error
    finally:
        logger.handlers = handlers
