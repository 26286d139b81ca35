from difflib import SequenceMatcher

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageChops

from hoifast import InputError, Pipeline, PoseCritic, repair
from hoifast.loading.bundle import MINI
from hoifast.repairing import yolo
from hoifast.repairing.yolo import Yolo
from tests.support.yolo import write_yolo

WIDE = Image.new("RGB", (640, 320))  # a tenth of it fills rows 16 to 48 of the hand-built export's input


def test_boxes_come_in_the_pictures_pixels_best_first(tmp_path):
    boxes = [
        (10, 20, 20, 30, 0.5, 0),
        (50, 40, 70, 60, 0.9, 1),  # leaves the picture
        (10, 20, 20, 31, 0.4, 1),  # the first again, as another class
        (30, 20, 40, 30, 0.2, 0),  # too unsure
        (30, 2, 40, 12, 0.8, 0),  # in the padding
    ]
    regions = Yolo(write_yolo(tmp_path / "a.onnx", boxes, ("hand", "face")))(WIDE)
    assert [(each.name, each.box, each.mask, each.marked) for each in regions] == [
        ("face", (500, 240, 640, 320), None, True),
        ("hand", (100, 40, 200, 140), None, True),
    ]


def test_a_mask_is_cut_to_its_box_and_an_empty_one_is_no_region(tmp_path):
    prototypes = np.full((2, 16, 16), -1.0)
    prototypes[0, :, :4] = 1
    path = write_yolo(
        tmp_path / "a.onnx", [(8, 20, 24, 40, 0.9, 0), (40, 20, 60, 40, 0.8, 0)], ("hand",), prototypes
    )
    (region,) = Yolo(path)(WIDE)
    drawn = region.drawn(WIDE.size)
    assert drawn.getbbox() == (80, 40, 160, 240) and np.count_nonzero(drawn) == 80 * 200


@pytest.mark.parametrize("metadata", [None, {"task": "obb"}, {"task": "classify"}, {"head": "RTDETRDecoder"}])
def test_other_models_are_refused(tmp_path, metadata):
    path = write_yolo(tmp_path / "a.onnx", [], **metadata) if metadata else MINI / "pose.onnx"
    with pytest.raises(InputError, match="no YOLO export"):
        Yolo(path)


def test_a_pytorch_file_gets_the_command_that_converts_it():
    with pytest.raises(InputError, match=r"yolo export model=hand\.pt format=onnx"):
        Yolo("hand.pt")


def test_only_the_models_region_is_repainted_though_no_person_is_there(tmp_path):
    def paint(picture, mask, box, seeds, strengths):
        return [Image.composite(Image.new("RGB", picture.size, "red"), picture, mask) for _ in seeds]

    path, picture = (
        write_yolo(tmp_path / "a.onnx", [(8, 8, 24, 24, 0.9, 0)]),
        Image.new("RGB", (128, 128), "grey"),
    )
    critic = PoseCritic(MINI / "segmenter.onnx", MINI / "pose.onnx")
    with Pipeline.load("mini", engine="torch") as pipe:
        refined = pipe.refine(picture, regions=path, candidates=1)
    for result in repair(picture, paint, critic, regions=str(path), size=128), refined:
        assert (result.outcome, result.summary) == ("repaired", "repainted the hand")
        changed = ImageChops.difference(result.image, picture).getbbox()
        np.testing.assert_allclose(changed, (16, 16, 48, 48), atol=4)


def test_a_picture_in_which_the_model_finds_nothing_is_left_alone(tmp_path):
    assert repair(WIDE, None, regions=write_yolo(tmp_path / "a.onnx", [])).outcome == "left alone"


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    """Offline, with its analytics off, and with its settings in a folder of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        patch.setattr(Image, "open", Image.open)  # it replaces these two when it is imported
        patch.setattr(torch, "save", torch.save)
        package = pytest.importorskip("ultralytics")
        package.settings.update(sync=False)
        yield package


def blobs(size, seed):
    coarse = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC))


def randomised(model):
    """As initialised, a network gives every anchor one low score and one box."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
        elif isinstance(layer, torch.nn.Conv2d) and layer.bias is not None and "cv" in name:
            torch.nn.init.normal_(layer.weight, std=2 / layer.in_channels**0.5)
            torch.nn.init.constant_(layer.bias, 2 if "cv2" in name else -3 * (layer.out_channels == 80))
    with torch.no_grad():
        pictures = np.array(
            [blobs((160, 128), seed).crop((0, -seed * 4, 160, 128 - seed * 4)) for seed in range(8)]
        )
        model.train()(torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("yolov8n", {}),
        ("yolov8n-seg", {}),
        ("yolov8n-seg", {"nms": True}),
        ("yolov8n-pose", {"batch": 2}),
        ("yolo11n-seg", {"dynamic": True}),
        ("yolo26n", {"nms": False}),
        ("yolo26n-seg", {"nms": False}),
    ],
    ids=str,
)
def test_regions_are_what_ultralytics_predicts_with_its_export(
    ultralytics, tmp_path, monkeypatch, config, options
):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = ultralytics.YOLO(f"{config}.yaml")
    randomised(model.model)
    shared = {"imgsz": (128, 160), "conf": 0.3, "iou": yolo.MAX_OVERLAP, "agnostic_nms": True}
    path = model.export(format="onnx", simplify=False, **shared, **options)
    if options.get("nms") is False:  # Ultralytics suppresses nothing after such a head
        monkeypatch.setattr(yolo, "MAX_OVERLAP", 1.0)
    ours, theirs = Yolo(path), ultralytics.YOLO(path)
    for picture in blobs((480, 288), 20), blobs((256, 512), 21):
        batch = [picture] * options.get("batch", 1)
        found = theirs.predict(batch, rect=False, retina_masks=True, **shared)[0]
        found = found[(found.boxes.xywh[:, 2:] > 4).all(1)]
        regions = [each for each in ours(picture) if min(np.subtract(each.box[2:], each.box[:2])) > 4]
        # A region's box is in whole pixels, so a sliver or a mask of a few pixels may be in one list alone.
        names, boxes = (found.names[int(k)] for k in found.boxes.cls), found.boxes.xyxy.round().tolist()
        expected = list(zip(names, map(tuple, boxes), strict=True))
        matcher = SequenceMatcher(None, [(each.name, each.box) for each in regions], expected, False)
        assert len(regions) >= 3 and matcher.ratio() > 0.97
        rows, columns = np.array(
            [(a + k, b + k) for a, b, size in matcher.get_matching_blocks() for k in range(size)]
        ).T
        if "seg" in config:
            masks = np.array([regions[row].drawn(picture.size) for row in rows]) > 0
            expected = found.masks.data.numpy()[columns] > 0
            assert (masks & expected).sum() > 0.97 * (masks | expected).sum()
