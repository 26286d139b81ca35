import json
import re
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from hoifast.cli.options import flag
from hoifast.errors import InputError, spelled

UNET = "unet/diffusion_pytorch_model.safetensors"
VAE = "vae/diffusion_pytorch_model.safetensors"
TEXT = "text_encoder/model.safetensors"
CHECKER = "safety_checker/model.safetensors"
NETWORKS = ("unet", "vae", "text_encoder")


@contextmanager
def refused(*words, kind=InputError):
    """Expects an error of one line that has all of `words`."""
    with pytest.raises(kind) as caught:
        yield
    message = spelled(caught.value.message, flag)
    assert "\n" not in message
    assert isinstance(caught.value, InputError) == (kind is InputError)
    for word in words:
        assert word in message


def assert_same_networks(actual, expected, atol=0.0):
    for name in (*NETWORKS, *["text_encoder_2"] * (actual.text_encoder_2 is not None)):
        ours, theirs = getattr(actual, name).state_dict(), getattr(expected, name).state_dict()
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {
        key: tensor.detach().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
    }
    save_file(tensors, path, metadata)
    return path


def edit_weights(path, change):
    return save(path, change(load_file(path)))


def renamed(tensors, *rules):
    def rename(key):
        for old, new in rules:
            key = re.sub(old, new, key)
        return key

    return {rename(key): tensor for key, tensor in tensors.items()}


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
