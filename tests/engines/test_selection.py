"""What is refused at once, before any model is looked for."""

from types import SimpleNamespace

import pytest
import torch

from hoifast import HoifastError, Pipeline
from hoifast.cli.doctor import examine
from hoifast.runtime.registry import find_device
from hoifast_engines import selection
from hoifast_engines.backends.trt import library
from hoifast_engines.errors import EngineError
from tests.engines.toys import CPU

CUDA = torch.device("cuda:0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "trt"}, r"needs an NVIDIA GPU.*pip install 'hoifast\[trt\]'"),
        ({"engine": "triton"}, "needs an NVIDIA GPU.*engine=.torch."),
        ({"engine": "onnx", "dtype": "bf16"}, "Set `dtype` to fp32 or fp16"),
    ],
)
def test_an_engine_that_cannot_run_is_refused_before_any_download(monkeypatch, options, message):
    monkeypatch.setattr(
        "hoifast.loading.spec.locate", lambda *_, **__: pytest.fail("the model was looked for")
    )
    with pytest.raises(HoifastError, match=message):
        Pipeline.load(device="cpu", **options)


def test_auto_is_torch_in_fp32_on_a_cpu():
    assert selection.choose_backend("auto", CPU).name == "torch"
    assert [selection.choose_dtype("auto", device) for device in (CPU, CUDA)] == [
        torch.float32,
        torch.float16,
    ]


def test_a_missing_device_is_refused_with_those_that_are_here():
    with pytest.raises(ValueError, match="no device 'cuda:99' here: use one of cpu"):
        selection.choose_device("cuda:99")


def test_a_driver_that_is_too_old_is_named(monkeypatch, caplog):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert selection.choose_device("auto").type != "cuda" and not caplog.text
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert selection.choose_device("cpu") == CPU and not caplog.text
    assert selection.choose_device("auto").type != "cuda"
    assert "Running on the CPU" in caplog.text and "too old (found version 12040)" in caplog.text
    with pytest.raises(ValueError, match=r"too old.*580"):
        selection.choose_device("cuda")


def test_a_pytorch_without_cuda_beside_an_nvidia_card_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert selection.choose_device("auto").type != "cuda" and not caplog.text
    monkeypatch.setattr("shutil.which", {"nvidia-smi": "C:/Windows/System32/nvidia-smi.exe"}.get)
    selection.choose_device("auto")
    assert "Running on the CPU, because this PyTorch has no CUDA" in caplog.text
    assert "has no CUDA" in examine("cpu")["machine"]["gpu"]


def test_onnx_takes_the_cpu_even_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert (find_device("auto"), find_device("auto", "onnx")) == (CUDA, CPU)
    with pytest.raises(EngineError, match="device='cpu'"):
        selection.choose_backend("onnx", CUDA)


@pytest.fixture
def package_for(monkeypatch):
    def choose(card, capability, installed):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(library, "find_spec", installed.__contains__)
        monkeypatch.setattr(library, "load", lambda package: package)
        return library.for_device(CUDA)

    return choose


def test_tensorrt_comes_before_tensorrt_rtx(package_for):
    assert package_for("NVIDIA GeForce RTX 4090", (8, 9), ["tensorrt", "tensorrt_rtx"]) == "tensorrt"
    assert package_for("NVIDIA GeForce RTX 4090", (8, 9), ["tensorrt_rtx"]) == "tensorrt_rtx"


@pytest.mark.parametrize(
    ("card", "capability", "installed", "cause"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), ["tensorrt_rtx"], "this is a NVIDIA H100"),
        ("NVIDIA GeForce RTX 2080", (7, 5), ["tensorrt_rtx"], "Ampere or newer RTX card"),
        ("NVIDIA GeForce RTX 4090", (8, 9), [], "not installed"),
    ],
)
def test_a_missing_tensorrt_says_what_to_install(package_for, card, capability, installed, cause):
    with pytest.raises(EngineError, match=rf"{cause}.*pip install 'hoifast\[trt\]'"):
        package_for(card, capability, installed)


def test_a_broken_or_old_tensorrt_says_what_to_install(monkeypatch):
    with pytest.raises(EngineError, match=r"does not import.*hoifast\[trt\]"):
        library.load("tensorrt_that_is_missing")
    monkeypatch.setattr(library, "import_module", lambda name: SimpleNamespace(__version__="8.6.1"))
    with pytest.raises(EngineError, match=r"8\.6\.1 is too old.*hoifast\[trt\]"):
        library.load.__wrapped__("tensorrt")
