"""Random LoRA files under kohya's names, for networks of any size. Only the layers' shapes are read."""

import re

import torch
from safetensors.torch import save_file

USUAL = r"attentions|encoder\.layers"  # what kohya's trainer changes by default
PREFIXES = {"unet": "lora_unet_", "text_encoder": "lora_te_text_model_", "text_encoder_2": "lora_te2_"}


def random_lora(path, pipeline, seed, layers=USUAL, *, kind="lora", rank=2, size=0.3, extra=None):
    """Changes the linear layers and convolutions whose names match `layers`, each by about `size`."""
    generator, tensors = torch.Generator().manual_seed(seed), dict(extra or {})

    def random(*shape):
        return torch.randn(shape, generator=generator) * torch.Size(shape[1:]).numel() ** -0.5

    for part, prefix in PREFIXES.items():
        for name, layer in getattr(pipeline, part, torch.nn.Module()).named_modules():
            if not (isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and re.search(layers, name)):
                continue
            out, *rest = layer.weight.shape
            down, up = random(rank, *rest), size * random(out, rank, *[1] * (len(rest) - 1))
            factors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(rank / 2)}
            if kind == "dora":
                factors["dora_scale"] = layer.weight.flatten(1).norm(dim=1) * (1 + size * random(out))
            elif kind == "loha":
                factors = {"hada_w1_a": up.flatten(1), "hada_w1_b": down.flatten(1)}
                factors |= {"hada_w2_a": random(out, rank), "hada_w2_b": torch.ones_like(down.flatten(1))}
            elif kind == "lokr":
                factors = {"lokr_w1": size * random(2, 1), "lokr_w2": random(out // 2, *rest)}
            tensors |= {f"{prefix}{name.replace('.', '_')}.{role}": each for role, each in factors.items()}
    save_file({key: each.half().contiguous() for key, each in tensors.items()}, path)
    return path
