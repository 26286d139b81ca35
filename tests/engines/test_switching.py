"""LoRA sets on the engines that make graphs. The `torch` engine, loaded with a set's LoRAs, is the oracle."""

import copy
from functools import cache
from importlib.util import find_spec

import pytest

from hoifast import Request
from hoifast_engines.backends.onnx_runtime import OnnxBackend
from hoifast_engines.backends.runners import eager
from tests.support.checkpoints import TINY, random_pipeline
from tests.support.compare import pixel_gap
from tests.support.loras import USUAL, random_lora
from tests.support.pipelines import PROMPT, load, load_stock

pytestmark = pytest.mark.usefixtures("empty_cache")
QUICK = Request(PROMPT, seed=0, steps=2, rounds=0)


@pytest.mark.skipif(find_spec("openvino") is None, reason="OpenVINO is not installed")
def test_openvino_switches_sets_within_its_graphs(tmp_path, monkeypatch):
    from hoifast_engines.backends.openvino import backend, graph, operations

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    stock = random_pipeline(TINY, unet=blocks | {"block_out_channels": [16, 32]})
    stock.save_pretrained(tmp_path)
    # Winograd's copies of the weights are made only for wide layers.
    monkeypatch.setattr(graph, "BOUND_ELEMENTS", 2**12)
    monkeypatch.setattr(operations, "_tile_side", lambda x, weight: 4 if len(weight) == 32 else None)
    layers = {"usual": USUAL, "all": "."}
    sets = {name: random_lora(tmp_path / f"{name}.safetensors", stock, 0, layers[name]) for name in layers}
    pipeline = load(tmp_path, engine="openvino", dtype="fp32", lora_sets=sets)
    plain = pipeline.generate(QUICK).image
    monkeypatch.setattr(backend, "Graph", lambda *_: pytest.fail("a switch should need no new graph"))
    for name in "all", "usual":
        image = pipeline.generate(QUICK, lora_set=name).image
        assert pixel_gap(image, load(tmp_path, loras=[sets[name]]).generate(QUICK).image) <= 1
        assert pixel_gap(image, plain) > 5
    assert pixel_gap(pipeline.generate(QUICK).image, plain) == 0


def test_where_graphs_hold_the_weights_a_set_gets_its_own_at_the_warm_up(small_folder, tmp_path, monkeypatch):
    built = []

    def runner(_backend, network, spec):
        """As an exported graph does, it keeps the weights of its first call. A real export takes seconds."""
        frozen = cache(lambda: built.append((spec.name, spec.weights.digest)) or copy.deepcopy(network))
        return lambda *inputs: eager(frozen())(*inputs)

    monkeypatch.setattr(OnnxBackend, "runner", runner)
    lora = random_lora(tmp_path / "ink.safetensors", load_stock(small_folder), 0)
    pipeline = load(small_folder, engine="onnx", lora_sets={"ink": lora})
    pipeline.warmup(tasks=["generate"])
    assert len({digest for name, digest in built if name == "U-Net"}) == 2
    assert pipeline.models.for_task("generate", "ink").engine.backend.warmed
    built.clear()
    result = pipeline.generate(QUICK, lora_set="ink")
    assert result.engine == "onnx" and not built
    assert pixel_gap(result.image, load(small_folder, loras=[lora]).generate(QUICK).image) <= 1
    assert pixel_gap(result.image, pipeline.generate(QUICK).image) > 5
