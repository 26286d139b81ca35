"""SDXL on users' cards, with every size divided by 1,024: the card, the weights and the maps."""

import pytest
import torch

from hoifast import HoifastError
from hoifast.loading.safety import load_safety_checker
from hoifast.loading.source import locate
from hoifast_engines import autoencoder, memory
from tests.simulated_cuda import driver
from tests.simulated_cuda.memory import card
from tests.support.checkpoints import TINY_XL, clip, random_pipeline, random_xl_pipeline
from tests.support.pipelines import load
from tools.mini.render.scene import render

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not driver.is_installed(), reason="needs the simulation")]
GIB = 2**20
TAKEN = 1.0  # GiB, by the desktop and the CUDA context
# An eighth of each side and a sixteenth of the first widths. Wide deep layers make up the weights.
SCALED = {
    "unet": TINY_XL["unet"]
    | {
        "sample_size": 16,
        "block_out_channels": [20, 40, 100],
        "transformer_layers_per_block": 1,
        "cross_attention_dim": 16,
    },
    "vae": TINY_XL["vae"] | {"sample_size": 128, "block_out_channels": [8, 16, 16, 16]},
    "text": clip(8, 2, 2),
    "text_2": clip(8, 2, 2) | {"projection_dim": 12},
}


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    pipeline = random_xl_pipeline(SCALED)
    pipeline.tokenizer.model_max_length = pipeline.tokenizer_2.model_max_length = 6  # keys and values
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("sdxl"))
    return folder


@pytest.fixture(autouse=True)
def scaled(monkeypatch):
    monkeypatch.setattr(autoencoder, "TILE", autoencoder.TILE // 8)
    monkeypatch.setattr(autoencoder, "OVERLAP", autoencoder.OVERLAP // 8)
    monkeypatch.setattr(memory, "WORKING_BYTES", memory.WORKING_BYTES // 1024)


def refine(folder, **options):
    with load(folder, device="auto", safety_checker=False, **options) as pipe:
        photo = render(0, size=128).image
        result = pipe.refine(photo, "a", box=(30, 30, 100, 100), rounds=1, resample_steps=1, seed=0)
        assert not any("torch engine" in warning for warning in result.warnings)
        return pipe.models.primary.engine


@pytest.mark.parametrize(("gibibytes", "windows"), [(8, False), (8, True), (12, True)])
def test_sdxl_refines_within_the_card(sdxl, gibibytes, windows):
    """Windows has no Triton, and its driver never refuses."""
    with card((gibibytes - TAKEN) * GIB, spills=windows) as gpu:
        engine = refine(sdxl, engine="torch" if windows else "auto")
    assert gpu.peak <= gpu.total
    assert 5.2e9 < 1024 * sum(weight.nbytes for weight in engine.networks.unet.buffers()) < 5.5e9


def test_a_card_that_cannot_hold_the_weights_is_named(sdxl):
    with card(4 * GIB), pytest.raises(HoifastError, match="out of memory"):
        refine(sdxl)


@pytest.mark.parametrize(("size", "place"), [(1, "cpu"), (80 * GIB, "cuda")])
def test_the_safety_checker_judges_from_the_host_if_it_has_to(tmp_path, size, place):
    random_pipeline(safety="flags").save_pretrained(tmp_path)
    pictures = torch.zeros(1, 3, 8, 8, dtype=torch.uint8, device="cuda")
    with card(size):
        checker = load_safety_checker(locate(tmp_path), pictures.device, torch.float16)
        assert (checker.model.device.type, checker(pictures)) == (place, [True])
