"""A checkpoint's networks, ready to run on one back end."""

import copy
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from hoifast_engines import autoencoder
from hoifast_engines.backends.pytorch import Backend
from hoifast_engines.cache import CacheKey
from hoifast_engines.digests import Weights
from hoifast_engines.graph_spec import GraphSpec, cache_key
from hoifast_engines.networks.conditioning import pooled_width
from hoifast_engines.networks.control import (
    ControlledUNet,
    ControlNet,
    MaskEmbedding,
    ObjectAttention,
    require_attention,
)
from hoifast_engines.networks.lowering import Lowering
from hoifast_engines.networks.unet import SalientUNet, UNet
from hoifast_engines.networks.vae import Decoder, Encoder, Half, downscaling
from hoifast_engines.placement import on_device

_GPU_LOCKS: dict[torch.device, Any] = {}


def device_lock(device: torch.device) -> Any:
    """A GPU's engines share one: while one captures a CUDA graph, none may wait for the whole device."""
    return _GPU_LOCKS.setdefault(device, threading.RLock()) if device.type == "cuda" else threading.RLock()


class Networks:
    """The inference form of a diffusers U-Net and VAE, and of the ControlNet that may go with them."""

    def __init__(
        self,
        unet: Any,
        vae: Any,
        device: torch.device,
        dtype: torch.dtype,
        weights: Weights | None = None,
        controlnet: Any = None,
        tokens: int = 77,
    ) -> None:
        to = Lowering(device, dtype)
        self.device, self.dtype, self.weights = device, dtype, weights or Weights()
        self.unet, self.pooled_width = UNet(to, unet), pooled_width(unet.config)
        # diffusers' `force_upcast` is on unless a config says otherwise, and only SDXL's pipelines heed it.
        overflows = dtype == torch.float16 and self.pooled_width and vae.config.force_upcast
        to_vae = Lowering(device, autoencoder.wide_dtype(device)) if overflows else to
        self.decoder: Half = Decoder(to_vae, vae)
        self.encoder: Half = Encoder(to_vae, vae)
        self.tokens = tokens  # in a short prompt
        if controlnet is not None:
            require_attention(unet.config)
        self.controlnet = None if controlnet is None else ControlNet(to, controlnet)
        self.mask_embedding = None if controlnet is None else MaskEmbedding(to, controlnet)
        self.factor: int = downscaling(vae.config)
        self.latent_channels: int = vae.config.latent_channels
        self.input_channels: int = unet.config.in_channels
        self.inpaints = self.input_channels > self.latent_channels
        self.text_width: int = unet.config.cross_attention_dim
        self.native_size: int = unet.config.sample_size * self.factor
        self.upcast_attention: bool = bool(unet.config.upcast_attention)
        self.embeds_guidance: bool = unet.config.time_cond_proj_dim is not None

    @property
    def vae_dtype(self) -> torch.dtype:
        return self.decoder.dtype

    def with_finite_vae(self) -> Self:
        """The same networks, with a wider VAE if theirs overflows fp16 on a trial picture."""
        if self.vae_dtype != torch.float16:
            return self
        noise = torch.randn(1, 16, 16, self.latent_channels, generator=torch.Generator().manual_seed(0))
        (picture,) = decoded = self.decoder(noise.to(self.device))
        if autoencoder.is_finite(decoded + self.encoder(picture.clamp(-1, 1))):
            return self
        wide, dtype = copy.copy(self), autoencoder.wide_dtype(self.device)
        wide.decoder, wide.encoder = (
            autoencoder.widened(half, dtype) for half in (self.decoder, self.encoder)
        )
        return wide

    def blank_hint(self, width: int, height: int) -> torch.Tensor:
        """Zeros in the shape of a mask's embedding."""
        assert self.controlnet is not None
        shape = height // self.factor, width // self.factor, len(self.controlnet.entry.weight)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def held_on(self, device: torch.device) -> Self:
        """The same networks, with their weights on `device`."""
        moved = copy.copy(self)
        for name, network in vars(self).items():
            if isinstance(network, nn.Module):
                setattr(moved, name, on_device(network, device))
        return moved


class Engine:
    """It holds nothing of any request. Use it, and the tensors it returns, inside `exclusive()`."""

    def __init__(self, networks: Networks, backend: Backend) -> None:
        self.backend, self.name, self.ops = backend, backend.name, backend.ops
        self.device, self.conditioning = networks.device, networks.unet.conditioning
        self.networks = networks = networks.held_on(torch.device("cpu")) if backend.compiles else networks
        self._differentiable = networks.unet

        vae = GraphSpec(
            "VAE decoder", networks.weights, networks.vae_dtype, pixels=networks.factor, upcast_attention=True
        )
        # Only PIBG and inversion run a latent with a lone prompt, and an inpainting U-Net does neither.
        prompted = () if networks.inpaints else (2,)
        unet = replace(
            vae,
            name="U-Net",
            dtype=networks.dtype,
            buckets=(1, 2, 4, 8),
            prompted=prompted,
            upcast_attention=networks.upcast_attention,
        )
        self.unet = backend.runner(networks.unet, unet)
        self.salient_unet = backend.runner(SalientUNet(networks.unet), replace(unet, name="U-Net for SAG"))
        self.decoder = backend.runner(networks.decoder, vae)
        self.encoder = backend.runner(networks.encoder, replace(vae, name="VAE encoder", pixels=1))
        if networks.controlnet is not None and networks.mask_embedding is not None:
            self.control_conditioning = on_device(networks.controlnet.conditioning, self.device)
            controlled = ControlledUNet(networks.unet, networks.controlnet)
            self.controlled_unet = backend.runner(controlled, replace(unet, name="U-Net with ControlNet"))
            self.object_attention = backend.runner(
                ObjectAttention(networks.unet), replace(unet, name="Prompt-Attention")
            )
            self.mask_embedding = backend.runner(
                networks.mask_embedding,
                replace(unet, name="mask embedding", cells=networks.factor**-2, pixels=1),
            )
        self._queued: deque[torch.cuda.Event] = deque()
        self._lock = device_lock(self.device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # the weights were made there

    def decode(self, latent: Tensor) -> Tensor:
        """[h, w, C] to a picture [H, W, 3] in about [−1, 1]."""
        return autoencoder.run(self.decoder, self.networks.decoder, latent[None])[0][0]

    def encode(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """[H, W, 3] to the posterior's mean and deviation, each [h, w, C]."""
        mean, deviation = autoencoder.run(self.encoder, self.networks.encoder, picture[None])
        return mean[0], deviation[0]

    def differentiable_unet(self) -> UNet:
        """The PyTorch form, for methods that need gradients. Beside compiled graphs, it is a second copy."""
        if self.backend.compiles:
            self._differentiable = on_device(self._differentiable, self.device)
        return self._differentiable

    def sync_previous_step(self) -> None:
        """Call it after each step. It waits for the step before, so the device always has one to work on.

        A host that ran further ahead would make a newcomer, or a cancellation, wait for all it had queued.
        """
        if self._stream is not None:
            self._queued.append(self._stream.record_event())
            if len(self._queued) > 1:
                self._queued.popleft().synchronize()

    def cache_key(self, subject: str) -> CacheKey:
        """The cache's key for something that is known about this engine as a whole."""
        return cache_key(self.name, self.networks.weights, self.networks.dtype, self.device, network=subject)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """One thread at a time, on the engine's own device and stream, without gradients."""
        # The caller's modes stay outside: buffers that are made here serve later callers too.
        plain = torch.autocast(self.device.type, enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), plain, ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield
