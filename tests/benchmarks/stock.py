"""diffusers' networks as the baselines call them: eager, compiled or on OpenVINO. Latents are fp32 NCHW."""

from contextlib import contextmanager
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline

from hoifast_engines.host import trim_heap
from tests.benchmarks import files


class Calling(torch.nn.Module):
    """`function` as a module that owns `modules`, which is what a tracer needs."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.owned = function, torch.nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs)


def unet_of(pipeline):
    def predict(latents, timesteps, contexts, pooled=None, sizes=None):
        added = None if pooled is None else {"text_embeds": pooled, "time_ids": sizes}
        return pipeline.unet(latents, timesteps, contexts, added_cond_kwargs=added, return_dict=False)

    return Calling(predict, pipeline.unet)


def decoder_of(pipeline):
    vae = pipeline.vae
    return Calling(lambda latents: vae.decode(latents / vae.config.scaling_factor, return_dict=False), vae)


def encoder_of(pipeline):
    def encode(pixels):
        posterior = vae.encode(pixels, return_dict=False)[0]
        return vae.config.scaling_factor * posterior.mean, vae.config.scaling_factor * posterior.std

    return Calling(encode, vae := pipeline.vae)


class StockNetworks:
    """The text encoder and the safety checker stay in eager PyTorch, as they do in hoifast."""

    def __init__(self, folder, device, dtype, runtime="eager"):
        self.folder, self.device, self.dtype, self.runtime = folder, device, dtype, runtime
        self.pipeline = pipeline = DiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
        self.size = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
        self.is_xl = hasattr(pipeline, "text_encoder_2")
        if self.is_xl and dtype == torch.float16:
            torch.nn.Module.bfloat16(pipeline.vae)  # the real one overflows fp16, and fp32 would be slower
        if runtime == "compiled":
            pipeline.fuse_qkv_projections()
        elif runtime == "openvino":  # only their configs are needed
            pipeline.unet.to_empty(device="meta")
            trim_heap()
        self._unet = self.network("unet", unet_of)
        self._decoder, self._encoder = (
            self.network("decoder", decoder_of),
            self.network("encoder", encoder_of),
        )

    def network(self, name, make):
        """The module that `make` makes of a pipeline, in this runtime. It takes and gives fp32 tensors."""
        if self.runtime == "openvino":
            place = self.folder.with_name(f"{self.folder.name}-openvino-{name}")
            unused = {"text_encoder", "safety_checker", "unet" if name.endswith("coder") else "vae"}
            absent = dict.fromkeys(unused & self.pipeline.components.keys())
            load = partial(DiffusionPipeline.from_pretrained, self.folder, **absent)
            return on_openvino(place, lambda: make(load()), self.dtype)
        module, compiled = make(self.pipeline).requires_grad_(False), self.runtime == "compiled"
        layout = torch.channels_last if compiled else torch.contiguous_format
        dtype = next(module.to(memory_format=layout).parameters()).dtype
        if compiled:
            torch._dynamo.config.recompile_limit = 256  # each shape of each network is compiled on its own
            module = torch.compile(module, mode="reduce-overhead", fullgraph=True, dynamic=False)

        def cast(x):
            if x.ndim == 4:
                return x.to(dtype, memory_format=layout, copy=True)
            return x.to(dtype) if x.ndim > 1 else x  # timesteps stay exact

        def run(*inputs):
            if compiled:
                torch.compiler.cudagraph_mark_step_begin()
            with autotuning(compiled):
                outputs = module(*map(cast, inputs))
            return [each.to(torch.float32, copy=True) for each in outputs]  # a replay would overwrite them

        return run

    def unet(self, latents, timesteps, contexts):
        """`timesteps` has one for each row, or one for all."""
        others = [contexts]
        if self.is_xl:
            height, width = (side * self.pipeline.vae_scale_factor for side in latents.shape[2:])
            pooled = contexts[:, -1, : self.pipeline.text_encoder_2.config.projection_dim]
            others = [contexts[:, :-1], pooled, self._sizes(height, width, len(latents))]
        return self._unet(latents, timesteps.float().expand(len(latents)).contiguous(), *others)[0]

    @lru_cache  # noqa: B019  # a copy to the device in every step would make the host wait
    def _sizes(self, height, width, rows):
        return torch.tensor([[height, width, 0.0, 0.0, height, width]] * rows, device=self.device)

    def decoder(self, latents):
        return self._decoder(latents)[0]

    def posterior(self, pixels):
        """The mean and the deviation, one picture at a time."""
        return [torch.cat(each) for each in zip(*map(self._encoder, pixels.split(1)), strict=True)]

    def prompts(self, prompts):
        """The unconditional and the conditional embeddings. SDXL's pooled ones are a last row."""
        options = {"device": self.device, "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
        conditional, empty, *pooled = self.pipeline.encode_prompt(prompts, **options)
        if pooled:
            conditional, empty = (
                torch.cat([tokens, F.pad(row, (0, tokens.shape[-1] - row.shape[-1]))[:, None]], 1)
                for tokens, row in zip((conditional, empty), pooled, strict=True)
            )
        return empty.float(), conditional.float()

    def images(self, latents):
        """Decodes, one at a time so that the VAE is compiled once, and runs the safety checker."""
        pixels = torch.cat([self.decoder(latent[None]) for latent in latents])
        assert pixels.isfinite().all()
        self.check(pixels)
        return self.pipeline.image_processor.postprocess(pixels)

    def check(self, pixels):
        if not self.is_xl:
            assert not any(self.pipeline.run_safety_checker(pixels, self.device, self.dtype)[1] or [])

    def pixels(self, images):
        return self.pipeline.image_processor.preprocess(images).to(self.device)


def on_openvino(place, make, dtype):
    """As optimum-intel does it at its fastest: converted once with open shapes, and compiled for each one."""
    from hoifast_engines.backends.openvino.library import CORE, ov

    def convert(folder, inputs):
        model = ov.convert_model(make().eval(), example_input=inputs)
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)

    @lru_cache(2)  # each holds a copy of the weights
    def compiled(shapes):
        model = CORE.read_model(place / "model.xml")
        model.reshape({index: list(shape) for index, shape in enumerate(shapes)})
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        trim_heap()
        return CORE.compile_model(model, "CPU", options)

    def run(*inputs):
        inputs = tuple(each.contiguous() for each in inputs)
        files.once(place, lambda folder: convert(folder, inputs))
        model = compiled(tuple(each.shape for each in inputs))
        outputs = model([each.numpy() for each in inputs])
        if place.name.endswith("encoder"):  # it runs once a job, and its working memory is large
            model.release_memory()
        return [torch.from_numpy(each) for each in outputs.to_tuple()]

    return run


@contextmanager
def autotuning(enabled):
    """The compiled baselines get cuDNN's autotuning, as hoifast's convolutions do."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
