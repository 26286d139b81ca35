"""A VAE that overflows fp16, or does not fit in memory, still gives its picture."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hoifast_engines import autoencoder, selection
from hoifast_engines.backends.pytorch import TorchBackend
from hoifast_engines.engine import Engine
from tests.engines.toys import CPU, Skewed, networks_of
from tests.support.checkpoints import random_pipeline, random_xl_pipeline
from tests.support.compare import random, relative_error

MPS_MESSAGE = "MPS backend out of memory (MPS allocated: 17.02 GiB, other allocations: 1.10 GiB)"


def decoded_by(vae, latent):
    return vae.decode(latent.permute(2, 0, 1)[None] / vae.config.scaling_factor).sample[0].permute(1, 2, 0)


@pytest.mark.parametrize(("force_upcast", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_sdxls_vae_leaves_fp16_unless_its_config_says_that_it_is_fixed(force_upcast, dtype):
    stock = random_xl_pipeline()
    stock.vae.register_to_config(force_upcast=force_upcast)
    networks = networks_of(stock, dtype=torch.float16)
    assert (networks.dtype, networks.vae_dtype) == (torch.float16, dtype)


def test_a_vae_that_always_overflows_still_decodes_and_the_engine_is_not_blamed():
    stock, latent = random_pipeline(), random(8, 8, 4, device=CPU)
    stock.vae.decoder.conv_in.weight *= 3e4
    narrow = networks_of(stock, dtype=torch.float16)
    assert not narrow.decoder(latent[None])[0].isfinite().all()
    engine = selection.prepare(narrow, Skewed(), named=True, warn=pytest.fail)
    assert relative_error(engine.decode(latent), decoded_by(stock.vae, latent)) < 5e-3


def test_a_picture_that_overflows_is_decoded_again(stock):
    engine = Engine(networks_of(stock, dtype=torch.float16), TorchBackend())
    latent = 1e5 * random(8, 8, 4, device=CPU)
    assert not engine.decoder(latent[None])[0].isfinite().all()
    assert relative_error(engine.decode(latent), decoded_by(stock.vae, latent)) < 5e-3


@given(st.integers(1, 170), st.integers(1, 170))
def test_tiles_of_a_local_operation_make_its_whole_result(height, width):
    def doubled(x):
        return (x.repeat_interleave(2, 1).repeat_interleave(2, 2),)

    def halved(x):
        return (F.avg_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),)

    x = random(1, height, width, 2, device=CPU)
    torch.testing.assert_close(autoencoder.tiled(doubled, x, 1, 2), doubled(x))
    torch.testing.assert_close(autoencoder.tiled(halved, *doubled(x), 2, 1), (x,))


@pytest.mark.parametrize("shortage", ["CUDA", "MPS", "estimated"])
def test_a_vae_that_does_not_fit_runs_in_tiles(stock, monkeypatch, shortage):
    def refusing(runner):
        def run(x):
            if x.shape[2] in (100, 800):
                raise torch.OutOfMemoryError() if shortage == "CUDA" else RuntimeError(MPS_MESSAGE)
            return runner(x)

        return run

    engine, latent = Engine(networks_of(stock), TorchBackend()), random(6, 100, 4, device=CPU)
    whole = decoded_by(stock.vae, latent)
    mean, _ = engine.encode(whole)
    if shortage != "estimated":
        engine.decoder, engine.encoder = refusing(engine.decoder), refusing(engine.encoder)
    else:
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**6))
    assert 1e-4 < relative_error(engine.decode(latent), whole) < 0.15  # each tile has its own norms
    assert 1e-4 < relative_error(engine.encode(whole)[0], mean) < 0.15
