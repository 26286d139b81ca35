"""Makes a `LoadedModel` of a checkpoint's files, or of a diffusers pipeline that a program has loaded."""

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hoifast.errors import InputError, Option
from hoifast.loading.adapter import Adapter
from hoifast.loading.files import read_json
from hoifast.loading.pipeline_folder import load_pipeline
from hoifast.loading.source import HUB_NAME, Source
from hoifast.loading.spec import ModelSpec
from hoifast.loading.text import TextEncoder
from hoifast.presets import ResampleCalibration
from hoifast.runtime.models import LoadedModel, Runtime
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast_engines import live, memory, selection
from hoifast_engines.autoencoder import wide_dtype
from hoifast_engines.device import DeviceStream
from hoifast_engines.digests import Weights, file_digest
from hoifast_engines.engine import Engine, Networks
from hoifast_engines.host import trim_heap

UNET_MAPS = 32  # one evaluation's peak memory, in maps like its first. A step has two evaluations at a time
LoraTargets = Callable[[Any], Collection[str]]  # the weights of a `Checkpoint`'s U-Net that sets will change

# Their `__call__` is plain classifier-free guidance, as hoifast's own loop is.
_PLAIN_PIPELINES = {
    f"{family}{task}Pipeline"
    for family in ("StableDiffusion", "StableDiffusionXL", "LatentConsistencyModel")
    for task in ("", "Img2Img", "Inpaint")
}


def from_files(
    spec: ModelSpec, runtime: Runtime, adapter: Adapter | None, lora_targets: LoraTargets = lambda _: ()
) -> LoadedModel:
    """`adapter` is merged into an inpainting checkpoint, and left to the second checkpoint by any other."""
    place = spec.locate_pipeline(runtime.half) or spec.locate(runtime.half)
    inpaints = isinstance(place, Source) and place.inpainting
    if adapter is not None and spec.task == "inpaint" and not inpaints:
        raise InputError(
            f"{spec.name} is no inpainting checkpoint, which an adapter needs: give "
            f"{adapter.manifest.base_model}, or use ",
            Option("adapter", "none"),
            field="model",
        )
    if isinstance(place, Source):
        return _from_checkpoint(spec, place, runtime, adapter if inpaints else None, lora_targets)
    _refuse_engine(spec, "its family runs in diffusers")
    if spec.dtype == "auto" and wide_dtype(runtime.device) == torch.bfloat16:
        runtime = replace(runtime, dtype=torch.bfloat16)  # they were trained in it, and some overflow fp16
    pipeline = load_pipeline(place, spec.loras, runtime.dtype)
    model = PipelineModel(pipeline, runtime.device, ResampleCalibration.inside(place), spec.loras)
    revision, notes = spec.pinned().revision, model.move_to_device()
    identity = {"revision": revision} if revision else {"model_hash": spec.content()[:10]}
    return LoadedModel(spec, runtime, DeviceStream(runtime.device), model, identity, place, notes=notes)


def _from_checkpoint(
    spec: ModelSpec, source: Source, runtime: Runtime, adapter: Adapter | None, lora_targets: LoraTargets
) -> LoadedModel:
    if adapter is not None:
        adapter.check_fits(read_json(source.unet.config) | {"in_channels": 9})
    from hoifast.loading.checkpoint import load_checkpoint  # seconds of imports, so after every refusal
    from hoifast.loading.pretrained import count_parameters
    from hoifast.loading.safety import load_safety_checker

    device, notes = runtime.device, list[str]()
    dtype = selection.choose_dtype(spec.dtype, device, spec.engine, count_parameters(source.unet))
    runtime = replace(runtime, dtype=dtype)
    weights = _weights(spec, source, adapter)
    checkpoint = load_checkpoint(source, spec.loras, adapter, embeddings=spec.embeddings, dtype=dtype)
    tokens = checkpoint.tokenizer.model_max_length
    networks = Networks(
        checkpoint.unet,
        checkpoint.vae,
        device,
        dtype,
        weights,
        checkpoint.controlnet,
        tokens,
        consumes=True,
        lora_targets=lora_targets(checkpoint),
    )
    trim_heap()
    engine = _engine(networks, spec.engine, runtime, notes)
    with engine.exclusive():
        parameters = sum(encoder.num_parameters() for _, encoder in checkpoint.clips)
        text = TextEncoder(checkpoint, spec.clip_skip).to(*memory.placement(parameters, device, dtype))
        safety = load_safety_checker(source, device, dtype)
    _limit_batches(engine, checkpoint.unet.config)
    model = Model(engine, text, checkpoint.scheduler_config, ResampleCalibration.inside(source.configs))
    identity = _identity(spec, source, adapter)
    loaded = LoadedModel(spec, runtime, engine, model, identity, source.path, safety, notes)
    if size := checkpoint.latent_size:
        loaded.default_size = size[0] * model.factor, size[1] * model.factor
    return loaded


def _identity(spec: ModelSpec, source: Source, adapter: Adapter | None) -> dict[str, Any]:
    """The fields of `Origin` that tell the weights apart. A large file is read once, and then remembered."""
    fields: dict[str, Any] = {"revision": source.revision}
    if source.revision is None:
        fields["model_hash"] = (file_digest(source.path) if source.single_file else source.fingerprint())[:10]
    if spec.vae is not None:
        name = spec.vae.name if isinstance(spec.vae, Path) else spec.vae
        fields |= {"vae": name, "vae_hash": file_digest(source.vae.weights[0])[:10]}
    if adapter is not None:
        fields |= {"adapter": adapter.path.name, "adapter_lora": adapter.lora and adapter.lora.scale}
    return fields


def _weights(spec: ModelSpec, source: Source, adapter: Adapter | None) -> Weights:
    merged = [*spec.loras, *([adapter.lora] if adapter and adapter.lora else [])]
    parts = [(source.files, 1.0), *((lora.files, lora.scale) for lora in merged)]
    names = [str(spec.name), *(f"{lora.path.name}:{lora.scale:g}" for lora in spec.loras)]
    if adapter is not None:
        parts.append(((adapter.controlnet.config, *adapter.controlnet.weights), 1.0))
        names.append(adapter.path.name)
    return Weights(" + ".join(names), parts)


def _engine(networks: Networks, name: str, runtime: Runtime, notes: list[str]) -> Engine:
    backend = selection.choose_backend(name, runtime.device, runtime.dtype)
    backend.closing = runtime.closing
    return selection.prepare(networks, backend, named=name != "auto", warn=notes.append)


def _limit_batches(engine: Engine, unet_config: Any) -> None:
    """To a third of the free memory. CUDA graphs keep that, and the VAE and the detector need more."""
    per_pixel = 2 * UNET_MAPS * unet_config.block_out_channels[0] * engine.networks.dtype.itemsize
    engine.latent_pixels_that_fit = memory.free_bytes(engine.device) // 3 // per_pixel


def _refuse_engine(spec: ModelSpec, reason: str) -> None:
    if spec.engine not in ("auto", "torch"):
        raise InputError(Option("engine", spec.engine), f" cannot run {spec.name}, because {reason}")


def spec_of(pipeline: Any, **options: Any) -> ModelSpec:
    """With the pipeline's own name, device and precision."""
    from diffusers import DiffusionPipeline

    if not isinstance(pipeline, DiffusionPipeline):
        raise InputError(f"give a diffusers pipeline, not a {type(pipeline).__name__}", field="pipe")
    for part in "unet", "transformer", "vae", "scheduler":
        if getattr(pipeline, part, True) is None:
            raise InputError(f"the pipeline has no {part}: load it with one", field="pipe")
    denoiser = _denoiser(pipeline)
    dtype = next((name for name, each in selection.DTYPES.items() if each == denoiser.dtype), None)
    if dtype is None:
        raise InputError(f"the pipeline is in {denoiser.dtype}: use fp32, fp16 or bf16", field="pipe")
    place = str(pipeline.name_or_path or type(pipeline).__name__)
    name = place if HUB_NAME.fullmatch(place) and not Path(place).exists() else Path(place).name
    device = pipeline._execution_device  # of one that offloads, `device` is where the weights wait
    return replace(
        ModelSpec.of(device=device if device.type == "cuda" else device.type, dtype=dtype, **options),
        name=name,
    )


def from_pipeline(pipeline: Any, spec: ModelSpec, runtime: Runtime) -> LoadedModel:
    """Lowers each network where that is exact, and otherwise shares it. `pipeline` is not changed."""
    if hasattr(pipeline, "unload_ip_adapter") and getattr(_denoiser(pipeline), "encoder_hid_proj", None):
        raise InputError("hoifast has no image prompt for the IP-Adapter: unload it", field="pipe")
    if hasattr(pipeline, "unet") and not isinstance(side := pipeline.unet.config.sample_size, int):
        raise InputError(f"the U-Net's sample_size is {side}: set it to one number", field="pipe")
    checks = spec.safety_checker and getattr(pipeline, "safety_checker", None)
    safety = partial(_flags, pipeline, runtime) if checks else None
    notes: list[str] = []
    if reason := _left_to_diffusers(pipeline):
        _refuse_engine(spec, reason)
        if spec.clip_skip is not None:
            raise InputError(Option("clip_skip"), f" cannot be applied to {spec.name}, because {reason}")
        model = PipelineModel(pipeline, runtime.device, ResampleCalibration())
        notes.append(f"diffusers samples this pipeline, because {reason}.")
        return LoadedModel(spec, runtime, DeviceStream(runtime.device), model, {}, None, safety, notes)
    from hoifast.loading.checkpoint import Checkpoint

    sources, unlowered = {}, []
    for part, title in ("unet", "U-Net"), ("vae", "VAE"):
        sources[part] = live.without_spent_loras(getattr(pipeline, part))
        if obstacle := live.obstacle(sources[part]):
            if part == "unet":
                _refuse_engine(spec, f"its U-Net has {obstacle}")
            sources[part] = getattr(pipeline, part)
            unlowered.append(part)
            notes.append(f"The pipeline's {title} has {obstacle}, so it runs as it is, and not lowered.")
    networks = Networks(
        *(sources["unet"], sources["vae"], runtime.device, runtime.dtype),
        weights=live.LiveWeights(str(spec.name), *sources.values()),
        tokens=pipeline.tokenizer.model_max_length,
        unlowered=unlowered,
    )
    engine = _engine(networks, "torch" if "unet" in unlowered else spec.engine, runtime, notes)
    _limit_batches(engine, pipeline.unet.config)
    text, scheduler = TextEncoder(Checkpoint.of(pipeline), spec.clip_skip), copy.deepcopy(pipeline.scheduler)
    scale = inspect.signature(pipeline.__call__).parameters["guidance_scale"].default
    defaults = {"prompt_syntax": "plain", "guidance_scale": scale}
    own = Model(engine, text, _stated_config(scheduler), ResampleCalibration(), scheduler, defaults)
    return LoadedModel(spec, runtime, engine, own, {}, None, safety, notes)


def _denoiser(pipeline: Any) -> Any:
    return getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None) or pipeline


def _stated_config(scheduler: Any) -> dict[str, Any]:
    """Without what the scheduler's class filled in, where another sampler has defaults of its own."""
    filled = scheduler.config.get("_use_default_values", ())
    stated = {name: value for name, value in scheduler.config.items() if name not in filled}
    return stated | {"_class_name": type(scheduler).__name__}  # `from_config` keeps the former name


def _left_to_diffusers(pipeline: Any) -> str | None:
    """Why hoifast's own denoising loop would not give this pipeline's pictures, if it would not."""
    if (kind := type(pipeline).__name__) not in _PLAIN_PIPELINES:
        return f"it is a {kind}"
    for part in "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2":
        if getattr(pipeline, part, True) is None:
            return f"it lacks its {part}"
    if hasattr(pipeline.unet, "_hf_hook"):
        return "it offloads its networks"
    if not hasattr(pipeline.scheduler, "alphas_cumprod") or pipeline.vae.config.get("latents_mean"):
        return "its latents or noise levels are not Stable Diffusion's"
    return None


def _flags(pipeline: Any, runtime: Runtime, pictures: Tensor) -> list[bool]:
    """The verdicts of the pipeline's own safety checker."""
    _, flags = pipeline.run_safety_checker(
        pictures.to(torch.float32) / 127.5 - 1, runtime.device, runtime.dtype
    )
    return [bool(flag) for flag in flags]
