"""Writes the trained networks in the forms that full-size models come in."""

import json
import shutil
import warnings
from pathlib import Path

import onnx
import torch
from diffusers import DiffusionPipeline, StableDiffusionInpaintPipeline, StableDiffusionPipeline
from torch import nn

from hoifast.loading.bundle import MINI
from tools.mini.render.scene import SIZE
from tools.mini.train.diffusion import Denoiser, build_scheduler
from tools.mini.train.loop import Run
from tools.mini.train.pose import INPUT_SIZE, PoseNet
from tools.mini.train.segmenter import SegmenterNet
from tools.mini.train.spoilt import LABELS
from tools.mini.train.text import build_tokenizer
from tools.mini.train.vae import build_vae
from tools.mini.train.verbs import SIDE, THRESHOLD, VERBS, VerbNet


def _save_pipeline(run: Run, kind: type[DiffusionPipeline], denoiser: Denoiser, folder: Path) -> None:
    parts = {
        "vae": run.trained("decoder", build_vae()),
        "text_encoder": denoiser.text_encoder,
        "unet": denoiser.unet,
    }
    for part in parts.values():
        for weight in part.parameters():  # safetensors takes no channels-last layout
            weight.data = weight.data.to("cpu", torch.float16).contiguous()
    kind(
        **parts,
        tokenizer=build_tokenizer(),
        scheduler=build_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    # transformers would otherwise take the stored precision as the one to compute in; diffusers does not.
    parts["text_encoder"].config.dtype = torch.float32
    parts["text_encoder"].config.save_pretrained(folder / "text_encoder")


def _save_onnx(
    model: nn.Module, size: tuple[int, int], names: list[str], path: Path, metadata: dict[str, str]
) -> None:
    """`names` are the input's and then the outputs'."""
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter, since torch.export's writes the source files' paths into every node.
        torch.onnx.export(
            model.cpu(),
            (torch.zeros(2, 3, *size),),
            path,
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {0: "batch"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, path)


def save_scorer(run: Run, path: Path) -> None:
    metadata = {"verbs": json.dumps(VERBS), "threshold": str(THRESHOLD)}
    _save_onnx(run.trained("verbs", VerbNet()), (SIDE, SIDE), ["crop", "logits"], path, metadata)


def export(run: Run, folder: Path) -> None:
    """Puts `generate/`, `inpaint/` and the three ONNX files in `folder`, once all are written."""
    staging = folder / ".partial"
    shutil.rmtree(staging, ignore_errors=True)
    _save_pipeline(run, StableDiffusionPipeline, run.trained("generate", Denoiser()), staging / "generate")
    _save_pipeline(
        run, StableDiffusionInpaintPipeline, run.trained("inpaint", Denoiser(9)), staging / "inpaint"
    )
    pose, segmenter = run.trained("pose", PoseNet()), run.trained("segmenter", SegmenterNet())
    _save_onnx(pose, INPUT_SIZE, ["input", "simcc_x", "simcc_y"], staging / "pose.onnx", {})
    for calibration in "bundle.json", "pose.hoifast.json", "generate/hoifast.json":
        shutil.copy(MINI / calibration, staging / calibration)
    labels = {"labels": json.dumps(LABELS)}
    _save_onnx(segmenter, (SIZE, SIZE), ["image", "logits"], staging / "segmenter.onnx", labels)
    save_scorer(run, staging / "verbs.onnx")
    for source in [path for path in staging.rglob("*") if path.is_file()]:
        target = folder / source.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.chmod(0o644)  # safetensors writes for the owner alone
        source.replace(target)
    shutil.rmtree(staging)
