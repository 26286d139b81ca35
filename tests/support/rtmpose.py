"""mmpose's RTMPose with random weights: an oracle, and a full-size network for benchmarks."""

import importlib
import importlib.util
import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest
import torch

needs_mmpose = pytest.mark.skipif(
    importlib.util.find_spec("mmpose") is None,
    reason="needs `pip install --no-deps -r tests/requirements-mmpose.txt`",
)
CONFIG = ".mim/configs/body_2d_keypoint/rtmpose/body8/rtmpose-{size}_8xb256-420e_body8-256x192.py"


@cache
def mmpose_apis():
    """Imports mmpose, standing in for the modules that no longer import and that RTMPose does not use."""
    for name in ("", ".coco", ".cocoeval", ".mask"):
        sys.modules[f"xtcocotools{name}"] = importlib.import_module(f"pycocotools{name}")
    unused = {
        "mmdet": [],
        "mmdet.utils": ["ConfigType", "reduce_mean"],
        "mmcv.ops": ["MultiScaleDeformableAttention"],
        "mmpose.apis.inferencers": ["MMPoseInferencer", "Pose2DInferencer"],  # they need pkg_resources
    }
    for name, members in unused.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(members, object))
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("mmpose.models")
        return importlib.import_module("mmpose.apis")


def random_rtmpose(size="m", seed=0):
    """RTMPose-t, -s, -m or -l from mmpose's own config, without the flip test, as its exports are."""
    apis = mmpose_apis()
    from mmengine import Config

    package = Path(apis.__file__).parents[1]
    config = Config.fromfile(package / CONFIG.format(size=size))
    config.model.backbone.pop("_scope_")  # mmpose has its own copy of mmdet's CSPNeXt
    config.model.backbone.init_cfg = None
    config.model.test_cfg.flip_test = False
    config.train_dataloader = None
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = apis.init_model(config, device="cpu")

    # With its initial statistics the signal dies out, and every crop would give the same joints.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.nn.functional.interpolate(torch.randn(2, 3, 16, 12), (256, 192)), None)
    return model.eval()


def export_rtmpose(path, model=None):
    """Writes `model`, by default a full-size random RTMPose-m, with the signature of its makers' exports."""
    names = ["input", "simcc_x", "simcc_y"]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model or random_rtmpose(),
            (torch.zeros(1, 3, 256, 192), None),
            path,
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {0: "batch"} for name in names},
            dynamo=False,
        )
    return path
