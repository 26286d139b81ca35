"""A checkpoint's networks, ready to run on one back end."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .backends import Backend
from .networks.lowering import Lowering
from .networks.unet import SalientUNet, UNet
from .networks.vae import Decoder, Encoder


class Networks:
    """The inference form of a diffusers U-Net and VAE."""

    def __init__(self, unet: Any, vae: Any, device: torch.device, dtype: torch.dtype) -> None:
        to = Lowering(device, dtype)
        self.device, self.dtype = device, dtype
        self.unet, self.decoder, self.encoder = UNet(to, unet), Decoder(to, vae), Encoder(to, vae)
        self.factor: int = 2 ** (len(vae.config.block_out_channels) - 1)
        self.latent_channels: int = vae.config.latent_channels
        self.input_channels: int = unet.config.in_channels
        self.text_width: int = unet.config.cross_attention_dim
        self.native_size: int = unet.config.sample_size * self.factor


class Engine:
    """It holds nothing of any request. Use it, and the tensors it returns, inside `turn()`."""

    def __init__(self, networks: Networks, backend: Backend) -> None:
        self.networks, self.name, self.ops = networks, backend.name, backend.ops
        self.device, self.conditioning = networks.device, networks.unet.conditioning
        self.unet = backend.runner(networks.unet)
        self.salient_unet = backend.runner(SalientUNet(networks.unet))
        self.decoder, self.encoder = backend.runner(networks.decoder), backend.runner(networks.encoder)
        self._lock = threading.RLock()
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # the weights were made there

    def differentiable_unet(self) -> UNet:
        """The PyTorch form, for methods that need gradients."""
        return self.networks.unet

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One thread at a time, on the engine's own device and stream, without gradients."""
        with self._lock, torch.no_grad(), ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield
