import copy
import csv
from importlib.util import find_spec

import numpy as np
import pytest
import safetensors.torch
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2

from hoifast.errors import HoifastError, InputError
from hoifast.perception.maskrcnn import LABELS, MaskRCNN
from hoifast.perception.perceiver import Perceiver
from hoifast.presets import Guidance
from hoifast_engines.selection import choose_backend
from tests.support.checkpoints import SHARED, needs_shared

IMAGES = torch.randint(256, (2, 3, 56, 72), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def lightened(model):
    """The full network on a small input with few boxes."""
    model.transform.min_size = (96,)
    model.rpn._post_nms_top_n["testing"] = 8
    model.roi_heads.detections_per_img = 4
    return model.eval()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = lightened(maskrcnn_resnet50_fpn_v2())
    for module in model.modules():  # keeps activations near 1, so that scores and masks do not saturate
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    with torch.no_grad():
        model.roi_heads.box_predictor.cls_score.weight *= 6
        model(IMAGES / 255)
    return model.eval()


@pytest.fixture(scope="module")
def expected(model):
    with torch.no_grad():
        return model(list(IMAGES / 255))


def assert_equal(found, expected, min_score):
    for instances, oracle in zip(found, expected, strict=True):
        kept = {name: values[oracle["scores"] >= min_score] for name, values in oracle.items()}
        assert [instance.label for instance in instances] == [LABELS[label] for label in kept["labels"]]
        for i, instance in enumerate(instances):
            assert instance.score == pytest.approx(kept["scores"][i].item(), abs=1e-5)
            np.testing.assert_allclose(instance.box, kept["boxes"][i], atol=1e-3)
            np.testing.assert_array_equal(instance.mask, kept["masks"][i, 0] > 0.5)


def test_instances_equal_torchvisions_at_any_threshold(model, expected):
    scores = torch.cat([each["scores"] for each in expected])
    assert len(scores.unique()) == 8
    assert all(0 < (each["masks"] > 0.5).sum() < (each["masks"] > 0).sum() for each in expected)
    for min_score in (0, scores.median().item(), scores.max().item(), 1):
        assert_equal(MaskRCNN("cpu", model=model, min_score=min_score)(IMAGES), expected, min_score)


@pytest.mark.skipif(find_spec("openvino") is None, reason="OpenVINO is not installed")
def test_on_openvino_instances_equal_torchvisions(model, expected):
    detector = MaskRCNN("cpu", model=copy.deepcopy(model), min_score=0)
    detector.offer_to(choose_backend("openvino", torch.device("cpu")).convert)
    assert not list(detector.model.backbone.parameters())
    for instances, oracle in zip(detector(IMAGES), expected, strict=True):
        np.testing.assert_allclose([each.score for each in instances], oracle["scores"], atol=1e-3)
        np.testing.assert_allclose([each.box for each in instances], oracle["boxes"], atol=0.05)
        assert (
            np.stack([each.mask for each in instances]) == (oracle["masks"][:, 0] > 0.5).numpy()
        ).mean() > 0.999


def test_half_precision_finds_what_torchvision_does(model, expected):
    detector = MaskRCNN("cpu", model=copy.deepcopy(model), min_score=0, fast=True)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in detector.model.modules())
    ((best, *_),), oracle = detector(IMAGES[:1]), expected[0]
    assert best.label == LABELS[oracle["labels"][0]]
    assert best.score == pytest.approx(oracle["scores"][0].item(), abs=0.05)
    np.testing.assert_allclose(best.box, oracle["boxes"][0], atol=1)
    assert (best.mask == (oracle["masks"][0, 0] > 0.5).numpy()).mean() > 0.97


def test_an_overflow_is_an_error_and_not_an_empty_picture(model):
    detector = MaskRCNN("cpu", model=copy.deepcopy(model), fast=True)
    detector.model.backbone.network.body.conv1.bias.data.fill_(6e4)
    with pytest.raises(HoifastError, match="NaN or infinity: use `dtype='fp32'`"):
        detector(IMAGES[:1])


@pytest.mark.parametrize(
    ("name", "save"), [("w.pth", torch.save), ("w.safetensors", safetensors.torch.save_file)]
)
def test_a_file_of_weights_is_loaded_and_follows_box_score(tmp_path, model, expected, pose_file, name, save):
    save(model.state_dict(), tmp_path / name)
    perceiver = Perceiver("cpu", tmp_path / name, pose_file)
    detector = perceiver._loaded_detector()
    (tmp_path / name).unlink()  # 177 MB
    lightened(detector.model)
    assert_equal(detector(IMAGES, min_score=0), expected, 0)

    guidances = [Guidance(box_score=score, objects="all") for score in (0, 1)]
    everything, nothing = perceiver.detect_scenes(IMAGES, ["", ""], guidances)
    assert min(instance.score for instance in everything.objects) < detector.min_score
    assert nothing.objects == ()


@pytest.mark.parametrize(
    "content", [{"conv.weight": torch.ones(1)}, torch.nn.ReLU()], ids=["other", "pickle"]
)
def test_other_files_are_refused(tmp_path, content):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"^.*other\.pth is not a state dict.*$"):
        MaskRCNN("cpu", tmp_path / "other.pth")


@needs_shared
def test_labels_are_hico_dets_objects():
    with (SHARED / "hico_categories.csv").open() as file:
        objects = {row["object"].replace("_", " ") for row in csv.DictReader(file)}
    assert objects == set(LABELS) - {"__background__", "N/A"}
