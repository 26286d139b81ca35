"""The `onnx` engine, and with it all that it shares with `trt`."""

import json
import logging
import subprocess
import sys
import warnings

import onnx
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from hoifast import Request
from hoifast.cli import main
from hoifast_engines import cache
from hoifast_engines.backends import compiled
from hoifast_engines.backends.export import export
from hoifast_engines.backends.onnx_runtime import OnnxBackend, open_session
from hoifast_engines.digests import Weights
from hoifast_engines.errors import EngineError
from hoifast_engines.graph_spec import GraphSpec
from tests.engines.toys import CPU, Mixer, mixer_inputs, mixer_usage, weights_in
from tests.support.compare import pixel_gap, relative_error
from tests.support.pipelines import PROMPT, load

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_images_equal_the_torch_engines(small_folder, exports, decoded):
    def work(engine):
        pipe = load(small_folder, engine=engine, safety_checker=False)
        results = pipe.generate_many(Request.batch([PROMPT, "a cup", ""], seed=1, steps=4, rounds=1))
        results.append(pipe.refine(photo, PROMPT, steps=3, rounds=1, seed=0))
        results.append(pipe.refine(photo, PROMPT, steps=3, rounds=1, method="pibg"))
        latents, decoded[:] = list(decoded), []
        return results, latents

    photo = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 50).convert("RGB")
    (expected, expected_latents), (results, latents) = work("torch"), work("onnx")
    assert len(latents) == len(expected_latents) > len(results)  # guided rounds ran
    *generated, refined = map(relative_error, latents, expected_latents)
    assert max(generated) < 2e-5
    assert refined < 2e-3  # inverting a random U-Net magnifies rounding a hundredfold
    assert max(pixel_gap(a.image, b.image) for a, b in zip(results, expected, strict=True)) <= 1
    assert {result.to_json()["engine"] for result in results} == {"onnx"}
    assert exports == ["U-Net", "VAE decoder", "VAE encoder"]


def test_commands_build_list_and_clear_and_a_warm_start_only_loads(small_folder, exports, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, ["engines", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result

    model = ["--model", str(small_folder), "--engine", "onnx"]
    assert "Building the onnx engine of the U-Net at 16x16, once." in run("build", *model, "--no-pose").stderr
    records = {
        record["network"]: record for record in map(json.loads, run("list", "--json").stdout.splitlines())
    }
    assert set(records) == {"kernels", *(f"{name} at 16x16" for name in exports)}
    assert 0 < max(records["U-Net at 16x16"]["verdict"].values()) < 1e-4
    assert run("list").stdout.count(" verified ") == 4

    script = """
import sys
from hoifast import Request
from hoifast.cli import main
from hoifast_engines import digests
from hoifast_engines import verification

digests.software()
digests._hash = verification.GraphCheck.check = None
main(sys.argv[1:], standalone_mode=False)
assert "onnxscript" not in sys.modules
"""
    options = ["generate", PROMPT, *model, "--rounds", "0", "--steps", "2", "-o", tmp_path / "warm.png"]
    warm = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True)
    assert warm.returncode == 0, warm.stderr
    assert "Building" not in warm.stderr and (tmp_path / "warm.png").is_file()

    assert "Deleted 4 entries" in run("clear").stderr
    assert run("list").stdout == ""


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--engine", "torch"], 2, "nothing to build"),
        (["--engine", "onnx", "--size", "4096"], 2, "2048"),
        (["--engine", "trt", "--device", "cpu"], 1, "pip install 'hoifast[trt]'"),
    ],
)
def test_build_refuses_in_one_line(arguments, code, message):
    result = CliRunner().invoke(main, ["engines", "build", *arguments])
    (line,) = result.stderr.splitlines()
    assert result.exit_code == code and message in line


def test_a_pipelines_graphs_are_keyed_on_its_loras(small_folder, tmp_path):
    def key(seed=None, scale=1):
        loras = []
        if seed is not None:
            layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
            down, up = torch.full((1, 32), 1.0 + seed), torch.ones(32, 1)
            save_file(
                {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, tmp_path / "a.safetensors"
            )
            loras = [f"{tmp_path / 'a.safetensors'}:{scale}"]
        return load(small_folder, engine="onnx", loras=loras).models.primary.engine.unet.spec.weights.digest

    keys = [key(), key(0), key(1), key(0, 0.5)]
    assert len(set(keys)) == 4 and key(0) == keys[1]


def test_other_weights_sizes_and_libraries_never_get_a_stale_graph(exports, tmp_path, monkeypatch):
    def check(seed, tokens=3):
        """Returns how many graphs have been built so far."""
        spec = mixer_usage(weights_in(tmp_path / "model", bytes([seed])))
        inputs = mixer_inputs(5, 2, tokens)
        torch.testing.assert_close(OnnxBackend(CPU).runner(Mixer(seed), spec)(*inputs), Mixer(seed)(*inputs))
        return len(exports)

    assert [check(0), check(1), check(0), check(0, tokens=4)] == [1, 2, 2, 3]
    monkeypatch.setattr(OnnxBackend, "library", "ONNX Runtime 99")
    assert check(0) == 4
    (cache.entries()[0].folder / "graph.onnx").write_bytes(b"cut off")
    assert check(0) == 5


def test_a_wrong_graph_is_refused_every_time_but_built_once(exports, tmp_path, monkeypatch):
    write = compiled.export
    monkeypatch.setattr(compiled, "export", lambda network, *rest: write(Mixer(seed=1), *rest))
    spec = mixer_usage(weights_in(tmp_path / "model", b"0"))
    for _ in range(2):
        with pytest.raises(EngineError, match=r"onnx engine differs.*mixer, batch 2x2, by \d"):
            OnnxBackend(CPU).runner(Mixer(), spec)(*mixer_inputs(1, 1))
    assert len(exports) == 1


@pytest.mark.parametrize(("room", "sizes"), [(0, [4]), (10**9, [3, 4])])
def test_graphs_for_other_sizes_stay_loaded_while_there_is_room(exports, room, sizes):
    backend = OnnxBackend(CPU)
    backend.resident_bytes = room
    runner = backend.runner(Mixer(), mixer_usage(Weights()))
    for tokens in 3, 4:
        runner(*mixer_inputs(1, 1, tokens))
    assert [shapes[0][1] for shapes in runner.loaded] == sizes


class Attention(nn.Module):
    def forward(self, x, ops=None):
        return (ops.attention(x, x, x, 2),)


def test_wide_attention_in_parts_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("hoifast_engines.backends.export.WIDE_LOGITS", 10)
    x, spec = torch.randn(1, 5, 8), GraphSpec("attention", Weights(), torch.float32, upcast_attention=True)
    export(Attention(), spec, [x[0]], path := tmp_path / "graph.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node].count("Softmax") == 2 * 3
    (actual,) = open_session(path).run(None, {"inputs_0": x.numpy()})
    expected = torch.cat([(head @ head.mT / 2).softmax(-1) @ head for head in x.chunk(2, -1)], -1)
    torch.testing.assert_close(torch.from_numpy(actual), expected)


@pytest.mark.parametrize(("side", "buckets"), [(64, (1, 2, 4, 8)), (80, (1, 2, 4)), (256, (1, 2))])
def test_large_images_are_compiled_for_small_batches(side, buckets):
    spec = GraphSpec("U-Net", Weights(), torch.float16, (1, 2, 4, 8), pixels=8)
    assert spec.at_size_of([torch.empty(side, side, 4)]).buckets == buckets


def test_wide_attention_keeps_its_logits_in_fp32(tmp_path):
    spec = GraphSpec("attention", Weights(), torch.float16, upcast_attention=True)
    export(Attention(), spec, [torch.zeros(5, 8, dtype=torch.float16)], tmp_path / "graph.onnx")
    graph = onnx.load(tmp_path / "graph.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    (softmax,) = (node for node in graph.node if node.op_type == "Softmax")
    assert (types[softmax.input[0]], types[graph.output[0].name]) == (
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.FLOAT16,
    )


def test_export_is_silent_and_leaves_the_process_as_it_was(tmp_path, capfd):
    def state():
        levels = [logging.getLogger(name).level for name in ("", "torch.onnx", "onnxscript")]
        flags = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, torch.is_grad_enabled()
        return levels, flags, list(warnings.filters), torch.get_rng_state().tolist()

    before = state()
    export(Mixer(), mixer_usage(Weights()), [rows[0] for rows in mixer_inputs(1, 1)], tmp_path / "graph.onnx")
    assert state() == before
    assert capfd.readouterr() == ("", "")
