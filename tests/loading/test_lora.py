import copy
from types import SimpleNamespace

import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline
from lycoris import create_lycoris
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.original_names import original_name
from hoifast.loading.source import Lora, locate
from tests.loading.helpers import NETWORKS, UNET, assert_same_networks, refused, renamed, save

ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn2"
KOHYA = f"lora_unet_{ATTENTION.replace('.', '_')}"
TEXT = "encoder.layers.0.self_attn"
COMFY = "text_encoders.clip_l.transformer."


@pytest.fixture
def load(saved_original):
    return lambda *loras: load_checkpoint(locate(saved_original), loras)


@pytest.fixture
def expected(original):
    return SimpleNamespace(**{name: copy.deepcopy(getattr(original, name)) for name in NETWORKS})


def kohya(name, down, up, alpha=None):
    tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
    return tensors if alpha is None else tensors | {f"{name}.alpha": torch.tensor(alpha)}


@pytest.mark.parametrize(
    ("key", "roles", "network", "layer"),
    [
        (f"unet.{ATTENTION}.to_k.lora_{{}}.weight", "AB", "unet", f"{ATTENTION}.to_k"),
        (f"{ATTENTION}.to_k.lora_{{}}.default.weight", "AB", "unet", f"{ATTENTION}.to_k"),
        (f"unet.{ATTENTION}.to_out.0.lora.{{}}.weight", None, "unet", f"{ATTENTION}.to_out.0"),
        (f"{ATTENTION}.processor.to_out_lora.{{}}.weight", None, "unet", f"{ATTENTION}.to_out.0"),
        (f"unet.{ATTENTION}.processor.to_v_lora.{{}}.weight", None, "unet", f"{ATTENTION}.to_v"),
        (f"{KOHYA}_to_out_0.lora_{{}}.weight", None, "unet", f"{ATTENTION}.to_out.0"),
        (
            "lora_unet_mid_block_attentions_0_proj_in.lora_{}.weight",
            None,
            "unet",
            "mid_block.attentions.0.proj_in",
        ),
        (f"text_encoder.{TEXT}.q_proj.lora_{{}}.weight", "AB", "text_encoder", f"{TEXT}.q_proj"),
        (
            f"text_encoder.text_model.{TEXT}.k_proj.lora_linear_layer.{{}}.weight",
            None,
            "text_encoder",
            f"{TEXT}.k_proj",
        ),
        (f"text_encoder.text_model.{TEXT}.to_out_lora.{{}}.weight", None, "text_encoder", f"{TEXT}.out_proj"),
        (
            "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_{}.weight",
            None,
            "text_encoder",
            "encoder.layers.0.mlp.fc1",
        ),
        (f"{COMFY}text_model.{TEXT}.v_proj.lora_{{}}.weight", None, "text_encoder", f"{TEXT}.v_proj"),
    ],
)
def test_every_spelling_reaches_its_layer(load, expected, tmp_path, key, roles, network, layer):
    weight = getattr(expected, network).get_submodule(layer).weight
    down, up = torch.randn(3, weight.shape[1]), torch.randn(len(weight), 3)
    weight += 0.7 * (up @ down).view_as(weight)
    tensors = dict(zip(map(key.format, roles or ("down", "up")), (down, up), strict=True))
    assert_same_networks(load(Lora(save(tmp_path / "v1.2.safetensors", tensors), 0.7)), expected, atol=1e-5)


def test_a_kohya_file_for_every_layer_merges_as_in_diffusers(load, saved_original, tmp_path):
    pipeline = StableDiffusionPipeline.from_pretrained(saved_original)
    tensors = {}
    for prefix, network in {
        "lora_unet_": pipeline.unet,
        "lora_te_text_model_": pipeline.text_encoder,
    }.items():
        for name, module in network.named_modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                out, *rest = module.weight.shape
                down, up = torch.randn(4, *rest), torch.randn(out, 4, *[1] * (len(rest) - 1))
                tensors |= kohya(prefix + name.replace(".", "_"), down.half(), up.half(), alpha=2.0)
    path = save(tmp_path / "all.safetensors", tensors)
    pipeline.load_lora_weights(path.parent, weight_name=path.name)
    pipeline.fuse_lora(lora_scale=0.6)
    pipeline.unload_lora_weights()
    assert_same_networks(load(Lora(path, 0.6)), pipeline, atol=1e-5)


def test_a_kohya_file_for_sdxl_merges_as_in_diffusers(xl_folder, tmp_path):
    pipeline = StableDiffusionXLPipeline.from_pretrained(xl_folder)
    tensors = {}
    for prefix, network in {
        "lora_unet_": pipeline.unet,
        "lora_te1_text_model_": pipeline.text_encoder,
        "lora_te2_": pipeline.text_encoder_2,
    }.items():
        for name, module in network.named_modules():
            if isinstance(module, torch.nn.Linear) and ("attentions" in name or "encoder" in name):
                down, up = torch.randn(4, module.in_features), torch.randn(module.out_features, 4)
                layer = original_name(pipeline.unet, name).replace(".", "_")
                tensors |= kohya(prefix + layer, down, up, alpha=2.0)
    assert any("input_blocks" in key for key in tensors)
    path = save(tmp_path / "xl.safetensors", tensors)
    pipeline.load_lora_weights(path.parent, weight_name=path.name)
    pipeline.fuse_lora(lora_scale=0.6)
    pipeline.unload_lora_weights()
    assert_same_networks(load_checkpoint(locate(xl_folder), [Lora(path, 0.6)]), pipeline, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "locon", "use_tucker": True, "train_norm": True},
        {"algo": "locon", "dora_wd": True},
        {"algo": "locon", "dora_wd": True, "wd_on_output": False},
        {"algo": "loha"},
        {"algo": "loha", "use_tucker": True, "dora_wd": True},
        {"algo": "lokr"},
        {"algo": "lokr", "use_tucker": True, "decompose_both": True},
        {"algo": "lokr", "full_matrix": True},
    ],
    ids=str,
)
def test_a_lycoris_file_merges_as_in_lycoris(load, expected, original, tmp_path, options):
    torch.manual_seed(0)
    network = create_lycoris(expected.unet, 1.0, 2, 1.0, conv_dim=2, conv_alpha=3.0, **options).eval()
    network.apply_to()
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    path = save(tmp_path / "a.safetensors", renamed(network.state_dict(), ("^lycoris_", "lora_unet_")))
    inputs = torch.randn(1, 4, 8, 8), 9, torch.randn(1, 77, 16)
    with torch.no_grad():
        wanted = expected.unet(*inputs).sample  # unmerged, as in training
    assert (wanted - original.unet(*inputs).sample).abs().max() > 0.01
    torch.testing.assert_close(load(Lora(path)).unet(*inputs).sample, wanted, atol=2e-4, rtol=0)
    assert_same_networks(load(Lora(path, 0.0)), original)


def test_full_differences_are_added(load, expected, tmp_path):
    layer = expected.unet.conv_in
    weight, bias = torch.randn_like(layer.weight), torch.randn_like(layer.bias)
    layer.weight += 0.5 * weight
    layer.bias += 0.5 * bias
    path = save(
        tmp_path / "a.safetensors", {"lora_unet_conv_in.diff": weight, "lora_unet_conv_in.diff_b": bias}
    )
    assert_same_networks(load(Lora(path, 0.5)), expected, atol=1e-6)


def test_all_that_comfyui_extracts_from_two_checkpoints_gives_the_second(xl_folder, tmp_path):
    """Its extractor writes a difference for every weight and bias, and for layers that no picture uses."""
    second, tensors = load_checkpoint(locate(xl_folder)), {}
    for prefix, network in {
        "diffusion_model.": second.unet,
        f"{COMFY}text_model.": second.text_encoder,
        "text_encoders.clip_g.transformer.": second.text_encoder_2,
    }.items():
        for name, parameter in network.named_parameters():
            layer, _, kind = name.rpartition(".")
            key = f"{prefix}{original_name(second.unet, layer)}.{'diff' if kind == 'weight' else 'diff_b'}"
            tensors[key] = torch.randn_like(parameter)
            parameter.data = parameter + tensors[key]
    tensors |= kohya(f"{COMFY}text_projection", DOWN, UP)
    tensors |= kohya("text_encoders.clip_h.transformer.text_model.encoder.layers.23.mlp.fc1", DOWN, UP)
    lora = Lora(save(tmp_path / "extracted.safetensors", tensors))
    assert_same_networks(load_checkpoint(locate(xl_folder), [lora]), second)


@pytest.mark.parametrize("kind", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_alphas_in_a_peft_config_merge_as_in_peft(load, expected, tmp_path, saver, kind):
    settings = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, **kind}
    patterns = {"rank_pattern": {"conv1": 2}, "alpha_pattern": {"attn2.to_q": 1}}
    config = LoraConfig(target_modules=["to_q", "conv1"], **settings, **patterns)
    unet = get_peft_model(expected.unet, config)
    if saver == "peft":
        unet.save_pretrained(tmp_path)
    else:
        text_config = LoraConfig(target_modules=["v_proj", "fc2"], **settings | {"lora_alpha": 3})
        text = get_peft_model(expected.text_encoder, text_config)

        def layers(model):
            return {
                k.removeprefix("base_model.model."): v for k, v in get_peft_model_state_dict(model).items()
            }

        StableDiffusionPipeline.save_lora_weights(
            tmp_path,
            layers(unet),
            layers(text),
            unet_lora_adapter_metadata=config.to_dict(),
            text_encoder_lora_adapter_metadata=text_config.to_dict(),
        )
        text.merge_and_unload()
    unet.merge_and_unload()
    (path,) = tmp_path.glob("*.safetensors")
    assert_same_networks(load(Lora(path)), expected, atol=1e-5)


def test_a_tucker_convolution_acts_as_its_three_convolutions(load, original, tmp_path):
    down, mid, up = torch.randn(2, 4, 1, 1), torch.randn(2, 2, 3, 3), torch.randn(16, 2, 1, 1)
    tensors = kohya("lora_unet_conv_in", down, up, alpha=1.0) | {"lora_unet_conv_in.lora_mid.weight": mid}
    merged = load(Lora(save(tmp_path / "a.safetensors", tensors))).unet.conv_in
    x = torch.randn(1, 4, 5, 5)
    side = torch.conv2d(torch.conv2d(torch.conv2d(x, down), mid, padding=1), up)
    torch.testing.assert_close(merged(x), original.unet.conv_in(x) + side / 2, atol=1e-4, rtol=1e-5)


def test_loras_with_one_file_name_add_up_and_leave_no_trace(
    load, expected, original, saved_original, tmp_path
):
    loras = []
    for name, scale, alpha in [("a", 0.5, 8.0), ("b", -1.5, 1.0)]:
        down, up = torch.randn(2, 32), torch.randn(32, 2)
        loras.append(
            Lora(save(tmp_path / name / "x.safetensors", kohya(f"{KOHYA}_to_q", down, up, alpha)), scale)
        )
        expected.unet.get_submodule(f"{ATTENTION}.to_q").weight += scale * alpha / 2 * up @ down
    on_disk = (saved_original / UNET).read_bytes()

    first = load(loras[0])
    assert_same_networks(load(*loras), expected, atol=1e-5)
    assert_same_networks(load(loras[0]), first)
    assert_same_networks(load(), original)
    assert (saved_original / UNET).read_bytes() == on_disk


DOWN, UP = torch.ones(2, 16), torch.ones(32, 2)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (kohya("lora_unet_double_blocks_0_img_attn_qkv", DOWN, UP), "double_blocks_0"),
        (kohya("lora_te2_text_model_encoder_layers_0_mlp_fc1", DOWN, UP), "text_encoder_2"),
        (kohya(f"{KOHYA}_to_v", torch.ones(2, 24), UP), "another shape"),
        (kohya(f"{KOHYA}_to_v", UP.T, DOWN.T), "another shape"),  # as many elements, transposed
        (kohya(f"{KOHYA}_to_v", DOWN, torch.ones(32, 3)), "another shape"),
        (kohya(f"{KOHYA}_to_v", DOWN * torch.nan, UP), "invalid values"),
        ({f"{KOHYA}_to_v.lora_down.weight": DOWN}, "lacks a factor"),
        ({f"unet.{ATTENTION}.to_k.lora_A.weight": DOWN}, "twice"),
        ({f"{KOHYA}_to_k.diff_b": DOWN}, "another shape"),  # that layer has no bias
        ({f"{KOHYA}_to_k.dora_scale": torch.ones(5, 1)}, "another shape"),
        ({f"{KOHYA}_to_k.diff": torch.ones(32, 16)}, "mixes"),
        ({f"{KOHYA}_to_v.hada_w1_a": DOWN}, "lacks a factor"),
        ({f"{KOHYA}_to_v.oft_blocks": DOWN}, "no known kind"),
        (kohya("lora_unet_middle_block_1_transformer_blocks_0_attn2_to_k", DOWN, UP), "twice"),
    ],
)
def test_a_lora_that_fits_only_in_part_is_refused(load, tmp_path, extra, words):
    path = save(tmp_path / "a.safetensors", kohya(f"{KOHYA}_to_k", DOWN, UP) | extra)
    with refused("a.safetensors", words):
        load(Lora(path))
