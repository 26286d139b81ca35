"""A checkpoint's networks, ready to run on one back end."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from hoifast_engines import autoencoder
from hoifast_engines.backends.pytorch import Backend
from hoifast_engines.backends.runners import Network, Runner, eager
from hoifast_engines.cache import CacheKey
from hoifast_engines.device import DeviceStream
from hoifast_engines.digests import Weights
from hoifast_engines.graph_spec import GraphSpec, cache_key
from hoifast_engines.networks.conditioning import Conditioning, pooled_width
from hoifast_engines.networks.control import (
    ControlledUNet,
    ControlNet,
    MaskEmbedding,
    ObjectAttention,
    require_attention,
)
from hoifast_engines.networks.lowering import Lowering, on_device
from hoifast_engines.networks.switching import NO_CHANGES, Changes, Switch
from hoifast_engines.networks.unet import SalientUNet, UNet
from hoifast_engines.networks.unlowered import RawConditioning, UnloweredUNet, UnloweredVae
from hoifast_engines.networks.vae import Decoder, Encoder, downscaling
from hoifast_engines.overlap import GuidancePairs

Denoiser = UNet | UnloweredUNet
Conditioner = Conditioning | RawConditioning  # a denoiser's `conditioning`


class Networks:
    """The inference form of a diffusers U-Net and VAE, and of the ControlNet that may go with them.

    Those named in `unlowered` run as they are, on every back end. `consumes` takes the others' weights.
    With `lora_targets`, the U-Net has a `switch`, which can change the source weights of those names.
    """

    def __init__(
        self,
        unet: Any,
        vae: Any,
        device: torch.device,
        dtype: torch.dtype,
        weights: Weights | None = None,
        controlnet: Any = None,
        tokens: int = 77,
        unlowered: Collection[str] = (),
        consumes: bool = False,
        lora_targets: Collection[str] = (),
    ) -> None:
        to = Lowering(device, dtype, consumes=consumes)
        self.device, self.dtype, self.weights = device, dtype, weights or Weights()
        self.switch = Switch(to, unet, lora_targets) if lora_targets else None
        self.unet: Denoiser
        if "unet" in unlowered:
            self.unet = UnloweredUNet(unet, device, dtype)
        else:
            self.unet = self.switch.unet if self.switch else UNet(to, unet)
        self.pooled_width = pooled_width(unet.config)
        # diffusers' `force_upcast` is on unless a config says otherwise, and only SDXL's pipelines heed it.
        overflows = bool(dtype == torch.float16 and self.pooled_width and vae.config.force_upcast)
        self.vae_dtype = autoencoder.wide_dtype(device) if overflows else dtype
        self.decoder: Network
        self.encoder: Network
        if "vae" in unlowered:
            own = UnloweredVae(vae, upcast=overflows and vae.dtype == torch.float16)
            self.decoder, self.encoder = own.decode, own.encode
        else:
            to_vae = Lowering(device, self.vae_dtype, consumes=consumes)
            self.decoder, self.encoder = Decoder(to_vae, vae), Encoder(to_vae, vae)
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


class Engine(DeviceStream):
    """It holds nothing of any request. Use it, and the tensors it returns, inside `exclusive()`."""

    def __init__(self, networks: Networks, backend: Backend) -> None:
        super().__init__(networks.device)
        self.backend, self.name, self.ops = backend, backend.name, backend.ops
        self.conditioning = networks.unet.conditioning
        self.networks = networks = networks.held_on(torch.device("cpu")) if backend.compiles else networks
        self._differentiable: Denoiser = networks.unet
        self._changes = NO_CHANGES
        if networks.switch:
            backend.expect_changes(networks.switch.buffers)

        def runner(network: Network, spec: GraphSpec) -> Runner:
            return backend.runner(network, spec) if isinstance(network, nn.Module) else eager(network)

        vae = GraphSpec(
            "VAE decoder", networks.weights, networks.vae_dtype, pixels=networks.factor, upcast_attention=True
        )
        # An inpainting U-Net seldom gets a lone prompt, so it has a graph of its own for that.
        prompted = () if networks.inpaints else (2,)
        unet = replace(
            vae,
            name="U-Net",
            dtype=networks.dtype,
            buckets=(1, 2, 4, 8),
            prompted=prompted,
            upcast_attention=networks.upcast_attention,
        )
        self.unet = runner(networks.unet, unet)
        self.guidance_pairs = GuidancePairs(backend, networks.unet, self.unet)
        self.decoder = runner(networks.decoder, vae)
        self.encoder = runner(networks.encoder, replace(vae, name="VAE encoder", pixels=1))
        self.salient_unet: Runner | None = None
        if not isinstance(networks.unet, UNet):  # the others read its attention layers
            return
        self.salient_unet = backend.runner(SalientUNet(networks.unet), replace(unet, name="U-Net for SAG"))
        if networks.controlnet is not None and networks.mask_embedding is not None:
            self.control_conditioning = on_device(networks.controlnet.conditioning, self.device)
            self._wait_for_caller()
            controlled = ControlledUNet(networks.unet, networks.controlnet)
            self.controlled_unet = backend.runner(controlled, replace(unet, name="U-Net with ControlNet"))
            self.object_attention = backend.runner(
                ObjectAttention(networks.unet), replace(unet, name="Prompt-Attention")
            )
            self.mask_embedding = backend.runner(
                networks.mask_embedding,
                replace(unet, name="mask embedding", latent_pixels=networks.factor**-2, pixels=1),
            )

    def with_changes(self, changes: Changes) -> Self:
        """An engine for other weights, which shares this one's networks, graphs and lock."""
        changed = copy.copy(self)
        changed._changes = changes
        return changed

    def activate(self) -> None:
        """Puts its weights in place, where they stay until an engine that shares them is activated."""
        with self.exclusive():
            if self.networks.switch:
                self.networks.switch.to(self._changes, self.backend.weights_changed)

    def decode(self, latent: Tensor) -> Tensor:
        """[h, w, C] to a picture [H, W, 3] in about [−1, 1]."""
        return autoencoder.run(self.backend, self.decoder, self.networks.decoder, latent[None])[0][0]

    def encode(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """[H, W, 3] to the posterior's mean and deviation, each [h, w, C]."""
        mean, deviation = autoencoder.run(self.backend, self.encoder, self.networks.encoder, picture[None])
        return mean[0], deviation[0]

    def differentiable_unet(self) -> Denoiser:
        """The PyTorch form, for methods that need gradients. Beside compiled graphs, it is a second copy."""
        if self.backend.compiles and isinstance(self._differentiable, UNet):
            self._differentiable = on_device(self._differentiable, self.device)
        return self._differentiable

    def cache_key(self, subject: str) -> CacheKey:
        """The cache's key for something that is known about this engine as a whole."""
        return cache_key(self.name, self.networks.weights, self.networks.dtype, self.device, network=subject)
