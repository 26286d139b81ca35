"""A family whose networks hoifast does not run, such as FLUX or SD 3: diffusers' own pipelines sample it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hoifast import prompts
from hoifast.errors import InputError, Message, NotFinite, Option
from hoifast.loading.source import Lora
from hoifast.presets import ResampleCalibration
from hoifast.request import Request, Sampling
from hoifast.sampling.base import ImageModel, R
from hoifast_engines.memory import free_bytes

SCHNELL_STEPS = 4
WORKING_BYTES_PER_PIXEL = 4096  # 4 GiB at 1024×1024, for the activations, the decode and the detectors
OnStep = Callable[[int, int], None]  # is told the steps that are done, and how many there are


class PipelineModel(ImageModel):
    """Its pipelines share the modules of `pipeline`, and have a scheduler of their own."""

    def __init__(
        self,
        pipeline: Any,
        device: torch.device,
        calibration: ResampleCalibration,
        loras: Iterable[Lora] = (),
    ) -> None:
        """`loras` are those that have been merged into it."""
        self._lora_scales = {lora.name: lora.scale for lora in loras}
        self.family, self._original = type(pipeline).__name__, pipeline
        # SDXL does without its first text encoder, and SD 3 without its third.
        needed = ["_2"] if "XL" in self.family else ["", "_2"]
        parts = [f"{part}{suffix}" for suffix in needed for part in ("text_encoder", "tokenizer")]
        self._lacks = [part for part in parts if getattr(pipeline, part, True) is None]
        self._drafting = _for_task(diffusers.AutoPipelineForText2Image, pipeline)
        self._inpainting = _for_task(diffusers.AutoPipelineForInpainting, pipeline)
        self._parameters = inspect.signature(self._drafting.__call__).parameters
        # Where there are two scales, the plain one is an input of the network, and the other the real one.
        self._scale = "guidance_scale" if self._default("guidance_scale") is not None else "true_cfg_scale"
        self._has_negative = self._scale == "true_cfg_scale" or "true_cfg_scale" not in self._parameters

        factor = getattr(self._drafting, "vae_scale_factor", 8)
        unet = getattr(pipeline, "unet", None)
        side = unet.config.sample_size if unet else getattr(self._drafting, "default_sample_size", 128)
        patch, self.inpaints = 1 if unet else 2, bool(unet and unet.config.in_channels == 9)
        self._defaults = {"steps": self._default("num_inference_steps"), "guidance_rescale": 0.0}
        self._defaults["guidance_scale"] = self._default(self._scale)
        is_flux = self.family.startswith("Flux")
        self._is_schnell = is_flux and not pipeline.transformer.config.get("guidance_embeds", True)
        if self._is_schnell:  # diffusers' defaults are FLUX.1-dev's
            self._defaults |= {"steps": SCHNELL_STEPS, "guidance_scale": 0.0}
            calibration = calibration.model_copy(update={"steps": min(calibration.steps, SCHNELL_STEPS)})
        super().__init__(device, calibration, side * factor, patch * factor)

    def move_to_device(self) -> list[str]:
        """Of a pipeline that hoifast loaded. What does not fit is offloaded, which the note then says."""
        pipeline, device = self._original, self.device
        networks = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        sizes = [sum(weight.nbytes for weight in network.parameters()) for network in networks]
        room = free_bytes(device) - WORKING_BYTES_PER_PIXEL * self.native_size**2
        if device.type != "cuda" or sum(sizes) <= room:
            pipeline.to(device)
            return []
        if by_network := max(sizes) <= room:
            pipeline.enable_model_cpu_offload(device=device)
        else:
            pipeline.enable_sequential_cpu_offload(device=device)
        unit = "network" if by_network else "layer"
        return [f"The model does not fit on the GPU, so each {unit} goes there in turn, which is slower."]

    def completed(self, request: R) -> R:
        defaults = {"sampler": "pipeline", "prompt_syntax": "plain", **self._defaults}
        if request.fast and not self._is_schnell:
            del defaults["steps"]
        if self._lacks and "prompt_embeds" not in self.tensors:
            raise InputError(
                f"the pipeline has no {self._lacks[0]}: load one, or give ", Option("prompt_embeds")
            )
        if isinstance(request, Request):
            if request.inversion in ("direct", "null-text"):
                raise self._refusal("inversion", request.inversion, "replay")
            defaults["method"] = "resample"
            for name, side in ("width", request.width), ("height", request.height):
                if side and side % self.factor:
                    multiple = f" should be a multiple of {self.factor} for a {self.family}"
                    raise InputError(Option(name), f"{multiple}, not {side}")
            if request.rounds == 0 and request.method != "sag":  # a draft alone is the same by every method
                request = request.replace(method="resample")
        request = request.with_defaults(**defaults).resolved()
        for name in "method", "sampler", "prompt_syntax", "guidance_rescale":
            if name in defaults and (value := getattr(request, name)) != defaults[name]:
                if not request.repeats.origin:
                    raise self._refusal(name, value, defaults[name])
                request = self._nearest(request, name, defaults[name])
        return request

    def notes(self, request: Sampling) -> Iterator[str]:
        yield from super().notes(request)
        yield from prompts.unmet_tags(request.prompt, "prompt", self._lora_scales)
        weighted = any(phrase.weight != 1 for part in prompts.parse(request.prompt) for phrase in part)
        if weighted and "prompt_embeds" not in self.tensors:
            yield f"A {self.family} reads a prompt's brackets and weights as words."
        if wildcard := dict(prompts.unsupported(request.prompt)).get("A wildcard"):
            yield f"A wildcard is not supported, so {wildcard} in the prompt was read as words."
        if request.negative_prompt and not self._has_negative:
            yield Message(f"A {self.family} has no use for ", Option("negative_prompt"), ".")

    def draft(self, request: Sampling, size: tuple[int, int], on_step: OnStep) -> Image.Image:
        return self._run(self._drafting, request, size, self.generator(request), on_step)

    def repaint(
        self,
        request: Sampling,
        picture: Image.Image,
        mask: NDArray[np.bool_],
        strength: float,
        generator: torch.Generator,
        on_step: OnStep,
    ) -> Image.Image:
        """`picture` with `mask` [H, W] repainted, in the last `strength` of the steps, and at least one."""
        inputs = {
            "image": picture,
            "mask_image": Image.fromarray(mask).convert("L"),
            "strength": strength if strength * request.steps >= 1 else min(1, 1.001 / request.steps),
        }
        return self._run(self._inpainting, request, picture.size, generator, on_step, **inputs)

    def _run(
        self,
        pipeline: Any,
        request: Sampling,
        size: tuple[int, int],
        generator: torch.Generator,
        on_step: OnStep,
        **inputs: Any,
    ) -> Image.Image:
        def after_step(_: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            on_step(step + 1, pipeline.num_timesteps)
            return tensors

        for name, value in self.tensors.items():
            if isinstance(value, torch.Tensor):
                inputs[name] = value.to(self.device, pipeline.dtype)
        if "prompt_embeds" not in inputs:
            inputs["prompt"] = prompts.without_tags(request.prompt)
        if self._has_negative and "negative_prompt_embeds" not in inputs:
            # Some pipelines take None to mean zeros, and those with a true scale to mean no guidance.
            inputs["negative_prompt"] = request.negative_prompt or ("" if "true" in self._scale else None)
        try:
            (pixels,) = pipeline(
                **inputs,
                **{self._scale: request.guidance_scale},
                width=size[0],
                height=size[1],
                num_inference_steps=request.steps,
                generator=generator,
                output_type="np",
                callback_on_step_end=after_step,
            ).images
        finally:
            self._original.maybe_free_model_hooks()  # as its own call would, if it offloads
        if not np.isfinite(pixels).all():
            raise NotFinite(
                f"the {self.family} gave NaN or infinity, so there is no image: try ", Option("dtype", "bf16")
            )
        return Image.fromarray((pixels * 255).round().astype(np.uint8))

    def _default(self, name: str) -> Any:
        return self._parameters[name].default

    def _refusal(self, name: str, value: object, instead: object) -> InputError:
        cause = f" needs hoifast's own U-Net, and this {self.family} runs in diffusers: use "
        return InputError(Option(name, value), cause, Option(name, instead))


def _for_task(auto: Any, pipeline: Any) -> Any:
    own: dict[str, Any] = {"scheduler": copy.deepcopy(getattr(pipeline, "scheduler", None))}
    if hasattr(pipeline, "safety_checker"):  # hoifast runs it, and withholds what it would paint black
        own |= {"safety_checker": None, "requires_safety_checker": False}
    try:
        derived = auto.from_pipe(pipeline, **own)
    except ValueError:
        derived = None
    parameters = inspect.signature(derived.__call__).parameters if derived else {}
    if "callback_on_step_end" not in parameters or "Control" in type(derived).__name__:
        raise InputError(
            f"hoifast cannot run a {type(pipeline).__name__}: give a text-to-image model that diffusers can "
            "also inpaint with, such as Stable Diffusion, SDXL, SD 3 or FLUX",
            field="model",
        )
    derived.set_progress_bar_config(disable=True)
    return derived
