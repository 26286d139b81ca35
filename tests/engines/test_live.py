"""State that lowering would lose is found, and such modules run as they are."""

import copy

import pytest
import torch
from diffusers.models.attention_processor import SlicedAttnProcessor
from peft import LoraConfig

from hoifast_engines import live
from hoifast_engines.networks.unet import UNet
from hoifast_engines.networks.unlowered import UnloweredUNet
from tests.engines.test_networks import CPU, FP32, tiny_unet
from tests.support.checkpoints import TINY_XL
from tests.support.compare import random, relative_error


def add_lora(unet):
    unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "conv1"], init_lora_weights=False))


def output_of(denoiser, width=16, pooled=None):
    times = denoiser.conditioning.time(torch.tensor([700.0, 20.5]), 4.0)
    contexts = denoiser.conditioning.text(random(2, 2, 77, width, device=CPU), pooled, (96, 64))
    return denoiser(random(2, 8, 12, 4, device=CPU), times, contexts)[0].detach()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (add_lora, "an unfused LoRA"),
        (lambda unet: unet.enable_freeu(0.9, 0.2, 1.2, 1.4), "FreeU"),
        (lambda unet: unet.set_attn_processor(SlicedAttnProcessor(1)), "SlicedAttnProcessor"),
        (lambda unet: unet.conv_in.register_forward_hook(lambda *_: None), "hooks"),
        (lambda unet: setattr(unet.conv_in, "padding_mode", "circular"), "circular padding"),
    ],
)
def test_state_that_lowering_would_lose_is_named(change, named):
    unet = tiny_unet()
    assert live.obstacle(unet) is None
    change(unet)
    assert named in live.obstacle(live.without_spent_loras(unet))


@pytest.mark.parametrize("spend", ["fuse_lora", "disable_adapters"])
def test_a_fused_or_disabled_lora_is_lowered_exactly_and_stays_in_the_source(spend):
    add_lora(unet := tiny_unet())
    getattr(unet, spend)()
    plain = live.without_spent_loras(unet)
    assert live.obstacle(plain) is None
    assert live.obstacle(unet) == "an unfused LoRA"
    expected = output_of(UnloweredUNet(unet, CPU, torch.float32))
    assert relative_error(output_of(UNet(FP32, plain)), expected) < 2e-5


def test_unlowered_and_lowered_agree_on_sdxl_with_embedded_guidance():
    unet, pooled = tiny_unet(**TINY_XL["unet"], time_cond_proj_dim=8), random(2, 2, 12, device=CPU)
    expected = output_of(UnloweredUNet(unet, CPU, torch.float32), 40, pooled)
    assert relative_error(output_of(UNet(FP32, unet), 40, pooled), expected) < 2e-5


def test_live_weights_are_known_by_their_content():
    unet = tiny_unet().to(torch.bfloat16)
    twin = copy.deepcopy(unet)
    assert live.LiveWeights("a", unet).digest == live.LiveWeights("b", twin).digest
    twin.conv_out.bias[0] += 1
    assert live.LiveWeights("a", unet).digest != live.LiveWeights("a", twin).digest
