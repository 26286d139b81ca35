"""The inference form against diffusers' modules."""

import pytest
import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel

from hoifast_engines.errors import UnsupportedArchitecture
from hoifast_engines.networks.conditioning import pooled_width
from hoifast_engines.networks.control import ControlledUNet, ControlNet, MaskEmbedding
from hoifast_engines.networks.lowering import Lowering
from hoifast_engines.networks.unet import UNet
from hoifast_engines.networks.vae import Decoder, Encoder
from hoifast_kernels import operations
from tests.support.checkpoints import SD2_INPAINT, SD15, SDXL, TINY, TINY_XL, perturbed, quickly_random
from tests.support.compare import DEVICE, random, relative_error

CPU = torch.device("cpu")
FP32 = Lowering(CPU, torch.float32)


def tiny_unet(**changes):
    torch.manual_seed(0)
    return perturbed(UNet2DConditionModel(**TINY["unet"] | changes))


def tiny_vae(**changes):
    torch.manual_seed(0)
    return perturbed(AutoencoderKL(**TINY["vae"] | changes))


def unet_error(source, size, *, latents=2, prompts=2, to=FP32, ops=operations.REFERENCE):
    """Each latent has its own timestep, and each of its rows its own prompt."""
    x = random(latents, source.config.in_channels, *size, device=CPU)
    text = random(latents, prompts, 77, source.config.cross_attention_dim, device=CPU)
    timesteps = torch.tensor([981.0, 20.5, 400.0])[:latents]
    pooled = added = None
    if width := pooled_width(source.config):
        pooled = random(latents, prompts, width, device=CPU)
        sizes = torch.tensor([[768.0, 1024, 0, 0, 768, 1024]] * (latents * prompts))
        added = {"text_embeds": pooled.flatten(0, 1), "time_ids": sizes}
    rows = (each.repeat_interleave(prompts, 0) for each in (x, timesteps))
    expected = source(*rows, text.flatten(0, 1), added_cond_kwargs=added).sample
    unet = UNet(to, source)
    (actual,) = unet(
        x.permute(0, 2, 3, 1).to(to.device),
        unet.conditioning.time(timesteps),
        unet.conditioning.text(text, pooled, (1024, 768)),
        ops,
    )
    assert actual.dtype == torch.float32
    return relative_error(actual.flatten(0, 1).permute(0, 3, 1, 2), expected)


def vae_error(source, size, *, to=FP32, ops=operations.REFERENCE):
    scale = source.config.scaling_factor
    latents = random(1, 4, *size, device=CPU)
    picture = source.decode(latents / scale).sample
    posterior = source.encode(picture).latent_dist
    actual = [
        *Decoder(to, source)(latents.permute(0, 2, 3, 1).to(to.device), ops),
        *Encoder(to, source)(picture.permute(0, 2, 3, 1).to(to.device), ops),
    ]
    expected = [picture, scale * posterior.mean, scale * posterior.std]
    return max(relative_error(a.permute(0, 3, 1, 2), e) for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("size", [(8, 8), (9, 13), (6, 7), (1, 2)], ids=str)
@pytest.mark.parametrize("prompts", [1, 2])
def test_unet_matches_diffusers(size, prompts):
    assert unet_error(tiny_unet(), size, prompts=prompts) < 2e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"use_linear_projection": True, "attention_head_dim": [1, 2, 4], "upcast_attention": True},
        {"in_channels": 9, "layers_per_block": 2},
        {
            "down_block_types": ["DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"],
        },
        TINY_XL["unet"],
        TINY_XL["unet"] | {"in_channels": 9},
    ],
    ids=["sd2", "inpainting", "late-attention", "sdxl", "sdxl-inpainting"],
)
def test_unet_variants_match_diffusers(changes):
    assert unet_error(tiny_unet(**changes), (8, 12)) < 2e-5


@pytest.mark.parametrize("changes", [{}, {"mid_block_add_attention": False, "layers_per_block": 2}], ids=str)
def test_vae_matches_diffusers(changes):
    assert vae_error(tiny_vae(**changes), (5, 8)) < 2e-5


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.float16, 4e-3)], ids=str)
def test_networks_on_fused_kernels_match_diffusers(dtype, limit):
    fused = {"to": Lowering(DEVICE, dtype), "ops": operations.fused(DEVICE)}
    assert unet_error(tiny_unet(), (6, 4), latents=1, **fused) < limit
    assert unet_error(tiny_unet(**TINY_XL["unet"]), (4, 4), latents=1, **fused) < limit
    assert vae_error(tiny_vae(), (2, 3), **fused) < limit


@pytest.mark.parametrize(
    "config",
    # SDXL has all its widths, but fewer layers of each: whole, the comparison needs 20 GB.
    [SD15["unet"], SDXL["unet"] | {"transformer_layers_per_block": [1, 2, 1], "layers_per_block": 1}],
    ids=["sd15", "sdxl"],
)
def test_real_size_unets_match_diffusers(config):
    assert unet_error(quickly_random(UNet2DConditionModel, config), (16, 12), latents=1) < 5e-5


def test_the_real_size_vae_matches_diffusers():
    assert vae_error(quickly_random(AutoencoderKL, SDXL["vae"]), (5, 6)) < 5e-5


def test_the_full_size_controlnet_steers_sd2_inpainting_as_in_diffusers():
    source = quickly_random(UNet2DConditionModel, SD2_INPAINT["unet"])
    steering = quickly_random(ControlNetModel, {**source.config, "in_channels": 4})
    x, text, mask = random(1, 9, 8, 8), random(3, 77, 1024), (random(1, 1, 64, 64) > 0).float()
    x, text, mask, t = x.cpu(), text.cpu(), mask.cpu(), torch.tensor([500.0])
    down, middle = steering(
        x[:, :4], t, text[2:], mask.repeat(1, 3, 1, 1), 0.9, guess_mode=True, return_dict=False
    )
    residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    expected = torch.cat([source(x, t, text[:1]).sample, source(x, t, text[1:2], **residuals).sample])

    unet, controlnet = UNet(FP32, source), ControlNet(FP32, steering)
    outputs, maps = ControlledUNet(unet, controlnet)(
        x.permute(0, 2, 3, 1),
        unet.conditioning.time(t),
        unet.conditioning.text(text[None, :2]),
        controlnet.conditioning.time(t),
        controlnet.conditioning.text(text[None, 2:]),
        *MaskEmbedding(FP32, steering)(mask.permute(0, 2, 3, 1)),
        torch.tensor([[0, 0.9]]),
        torch.ones(1, 77),
    )
    assert relative_error(outputs[0].permute(0, 3, 1, 2), expected) < 5e-5
    torch.testing.assert_close(maps, torch.ones(1, 5, 4, 4))  # all tokens have all the attention


@pytest.mark.parametrize(("name", "value"), [("act_fn", "gelu"), ("resnet_time_scale_shift", "scale_shift")])
def test_other_architectures_are_refused_by_name(name, value):
    with pytest.raises(UnsupportedArchitecture, match=f"{name}={value!r}"):
        UNet(FP32, tiny_unet(**{name: value}))


def test_lowering_neither_changes_nor_shares_the_source():
    source = tiny_unet()
    before = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    for buffer in UNet(FP32, source).buffers():
        buffer.zero_()
    assert all(torch.equal(before[name], tensor) for name, tensor in source.state_dict().items())
