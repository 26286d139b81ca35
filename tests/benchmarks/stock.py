"""diffusers' networks, eager or compiled, as the peers call them. Latents are fp32 NCHW."""

from contextlib import contextmanager

import torch
from diffusers import StableDiffusionPipeline


class StockNetworks:
    def __init__(self, folder, device, dtype, *, compiled=False):
        self.pipeline = pipeline = StableDiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
        self.device, self.dtype, self.compiled = device, dtype, compiled
        self.layout = torch.channels_last if compiled else torch.contiguous_format
        self.size = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
        self._unet, self._decoder = pipeline.unet.requires_grad_(False), pipeline.vae.decode
        if compiled:
            pipeline.fuse_qkv_projections()
            pipeline.unet.to(memory_format=self.layout)
            pipeline.vae.to(memory_format=self.layout)
            options = {"mode": "reduce-overhead", "fullgraph": True, "dynamic": False}
            self._unet = torch.compile(self._unet, **options)
            self._decoder = torch.compile(self._decoder, **options)

    def unet(self, latents, timestep, contexts):
        return self._call(self._unet, latents, timestep, contexts.to(self.dtype))

    def decoder(self, latents):
        return self._call(self._decoder, latents / self.pipeline.vae.config.scaling_factor)

    def prompts(self, prompts):
        """The unconditional and the conditional embeddings."""
        return self.pipeline.encode_prompt(prompts, self.device, 1, True)[::-1]

    def images(self, latents):
        """Decodes, one at a time so that the VAE is compiled once, and runs the safety checker."""
        pixels = torch.cat([self.decoder(latent[None]) for latent in latents])
        assert pixels.isfinite().all()
        pixels, flagged = self.pipeline.run_safety_checker(pixels, self.device, self.dtype)
        assert not any(flagged or [])
        return self.pipeline.image_processor.postprocess(pixels)

    def latent(self, image):
        vae, pixels = self.pipeline.vae, self.pipeline.image_processor.preprocess(image)
        mean = vae.encode(pixels.to(self.device, self.dtype)).latent_dist.mean
        return mean.float() * vae.config.scaling_factor

    def _call(self, network, latents, *others):
        """Returns a copy, because a CUDA graph's next replay overwrites its output."""
        if self.compiled:
            torch.compiler.cudagraph_mark_step_begin()
        with autotuning(self.compiled):
            latents = latents.to(self.dtype, memory_format=self.layout, copy=True)
            (output,) = network(latents, *others, return_dict=False)
        return output.to(torch.float32, copy=True)


@contextmanager
def autotuning(enabled):
    """The compiled peers get cuDNN's autotuning, as hoifast's convolutions do."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
