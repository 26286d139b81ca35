"""A checkpoint's networks, ready to run on one back end."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch

from .backends import Backend
from .cache import Facts
from .digests import Weights
from .networks.lowering import Lowering
from .networks.unet import SalientUNet, UNet
from .networks.vae import Decoder, Encoder
from .placement import on_device
from .usage import Usage, facts


class Networks:
    """The inference form of a diffusers U-Net and VAE."""

    def __init__(
        self, unet: Any, vae: Any, device: torch.device, dtype: torch.dtype, weights: Weights | None = None
    ) -> None:
        to = Lowering(device, dtype)
        self.device, self.dtype, self.weights = device, dtype, weights or Weights()
        self.unet, self.decoder, self.encoder = UNet(to, unet), Decoder(to, vae), Encoder(to, vae)
        self.factor: int = 2 ** (len(vae.config.block_out_channels) - 1)
        self.latent_channels: int = vae.config.latent_channels
        self.input_channels: int = unet.config.in_channels
        self.text_width: int = unet.config.cross_attention_dim
        self.native_size: int = unet.config.sample_size * self.factor
        self.wide_attention: bool = unet.config.upcast_attention

    def held_on(self, device: torch.device) -> Self:
        """The same networks, with their weights on `device`."""
        moved = copy.copy(self)
        moved.unet = on_device(self.unet, device)
        moved.decoder, moved.encoder = on_device(self.decoder, device), on_device(self.encoder, device)
        return moved


class Engine:
    """It holds nothing of any request. Use it, and the tensors it returns, inside `turn()`."""

    def __init__(self, networks: Networks, backend: Backend) -> None:
        self.backend, self.name, self.ops = backend, backend.name, backend.ops
        self.device, self.conditioning = networks.device, networks.unet.conditioning
        self.networks = networks = networks.held_on(torch.device("cpu")) if backend.compiles else networks
        self._differentiable = networks.unet

        vae = Usage(
            "VAE decoder", networks.weights, networks.dtype, pixels=networks.factor, wide_attention=True
        )
        unet = replace(
            vae, name="U-Net", buckets=(1, 2, 4, 8), prompted=(2,), wide_attention=networks.wide_attention
        )
        self.unet = backend.runner(networks.unet, unet)
        self.salient_unet = backend.runner(SalientUNet(networks.unet), replace(unet, name="U-Net for SAG"))
        self.decoder = backend.runner(networks.decoder, vae)
        self.encoder = backend.runner(networks.encoder, replace(vae, name="VAE encoder", pixels=1))
        self._lock = threading.RLock()
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # the weights were made there

    def differentiable_unet(self) -> UNet:
        """The PyTorch form, for methods that need gradients. Beside compiled graphs, it is a second copy."""
        if self.backend.compiles:
            self._differentiable = on_device(self._differentiable, self.device)
        return self._differentiable

    def facts(self, subject: str) -> Facts:
        """The cache's key for something that is known about this engine as a whole."""
        return facts(self.name, self.networks.weights, self.networks.dtype, self.device, network=subject)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One thread at a time, on the engine's own device and stream, without gradients."""
        # The caller's modes stay outside: buffers that are made here serve later callers too.
        plain = torch.autocast(self.device.type, enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), plain, ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield
