import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from scipy import stats

from hoifast.data.categories import find
from hoifast.data.hico import Labelled, Pair, to_fredzzhang, to_ppdm
from hoifast.errors import InputError
from hoifast.training.draws import Viewer, filled, frame, keys_at, shares
from hoifast.training.examples import Example, read_examples
from hoifast.training.settings import Data

PERSON, CUP = (10, 10, 50, 90), (60, 40, 80, 60)


@pytest.fixture
def read(tmp_path):
    """The examples that some annotations give, of the 100×100 images a.png and b.png."""
    for name in "a.png", "b.png":
        Image.new("RGB", (100, 100)).save(tmp_path / name)

    def examples(content, stage="controlnet", captions=None, encoding="utf-8", **options):
        (tmp_path / "labels.json").write_text(json.dumps(content), encoding)
        (tmp_path / "captions.json").write_text(json.dumps(captions), encoding)
        files = {"annotations": tmp_path / "labels.json", "captions": captions and tmp_path / "captions.json"}
        return read_examples(Data(images=tmp_path, **files), stage, **options).items

    return examples


def coco(*annotations):
    usual = {"image_id": 7, "category_id": 53, "bbox": [10, 30, 40, 20], "area": 500}
    return {
        "images": [{"id": 7, "file_name": "a.png", "width": 100, "height": 100}],
        "categories": [{"id": 1, "name": "person"}, {"id": 53, "name": "apple"}],
        "annotations": [usual | each for each in annotations],
    }


def holding(name):
    return to_ppdm(Labelled(name, (Pair(PERSON, CUP, find("hold", "cup")),)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_instance_is_a_square_on_its_longer_side(read, encoding):
    square = (10, 20, 50, 60)
    expected = Example("a.png", (100, 100), "apple", square, (square, square), ("a photo of an apple",))
    assert read(coco({}), encoding=encoding) == [expected]


def test_people_crowds_and_instances_under_300_pixels_are_left_out(read):
    changes = [{"category_id": 1}, {"iscrowd": 1}, {"area": 299.9}, {"area": 300}]
    content = coco(*(each | {"bbox": [k, 0, 40, 40]} for k, each in enumerate(changes)))
    assert [each.condition[0] for each in read(content)] == [3]
    assert [each.condition[0] for each in read(content, min_area=10)] == [2, 3]


def test_instances_and_captions_are_those_that_pycocotools_finds(scenes):
    data = Data(
        annotations=scenes / "coco_instances.json",
        captions=scenes / "coco_captions.json",
        images=scenes / "images",
    )
    instances, captions = COCO(data.annotations), COCO(data.captions)
    things = [each for each in instances.anns.values() if each["category_id"] != 1]
    for example, thing in zip(read_examples(data, "controlnet", 1).items, things, strict=True):
        assert example.image == instances.imgs[thing["image_id"]]["file_name"]
        assert example.object == instances.cats[thing["category_id"]]["name"]
        assert example.captions == tuple(each["caption"] for each in captions.imgToAnns[thing["image_id"]])


@pytest.mark.parametrize("stage", ["controlnet", "lora"])
@pytest.mark.parametrize("layout", [to_fredzzhang, lambda images: list(map(to_ppdm, images))])
def test_a_pair_masks_both_boxes_and_conditions_on_the_objects(read, stage, layout):
    pairs = (
        Pair(PERSON, CUP, find("hold", "cup")),
        Pair(PERSON, CUP, find("hug", "person")),
        Pair(PERSON, (0, 0, 25, 10), find("hold", "cup")),  # 250 pixels are too few
    )
    expected = Example("a.png", (100, 100), "cup", CUP, (PERSON, CUP), ("a photo of a person holding a cup",))
    assert read(layout([Labelled("a.png", pairs, (100, 100))]), stage) == [expected]


def test_an_image_without_a_caption_gets_the_template(read, caplog):
    examples = read([holding("a.png"), holding("b.png")], captions={"a.png": ["tea", " ", "coffee\r\n"]})
    assert [each.captions for each in examples] == [("tea", "coffee"), ("a photo of a person holding a cup",)]
    assert "no caption for 1 of 2 images" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (coco({}), {"stage": "lora"}, "no interactions"),
        (coco({"area": 5}), {}, "`min_area`"),
        (coco({"bbox": [1, 2, 3]}), {}, "no bbox"),
        (coco({"bbox": [1, 2, 3, float("nan")]}), {}, "finite"),
        (coco({"image_id": 8}), {}, "image 8"),
        (coco({"category_id": 9}), {}, "category 9"),
        ({"what": "else"}, {}, "no HICO-DET annotations"),
        ([holding("../a.png")], {}, "leaves"),
        ([holding("a.png"), holding("c.png")], {}, "1 of 2 images, such as c.png"),
        (coco({}), {"captions": {"c.png": "tea"}}, "no caption for any image"),
        (coco({}), {"captions": coco({})}, "give COCO captions"),
    ],
)
def test_bad_annotations_are_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_masks_grow_about_their_centres_and_conditions_do_not():
    holes = np.array([(60, 60, 140, 220), (200, 150, 300, 250)])
    example = Example("a.png", None, "cup", tuple(holes[1]), tuple(map(tuple, holes)), ("",))
    image, growths, rng = Image.new("RGB", (400, 400)), [], np.random.default_rng(0)
    for _ in range(500):
        _, boxes = frame(image, example, 400, rng)
        assert boxes[0].tolist() == holes[1].tolist()
        assert boxes[1:, :2] + boxes[1:, 2:] == pytest.approx(holes[:, :2] + holes[:, 2:], abs=1)
        growth = (boxes[1:, 2:] - boxes[1:, :2]) / (holes[:, 2:] - holes[:, :2])
        assert np.ptp(growth) < 0.03
        growths.append(growth.mean())
    assert stats.kstest(growths, stats.uniform(1.1, 0.4).cdf).pvalue > 0.01


@given(st.integers(80, 300), st.integers(80, 300), st.floats(0, 1), st.floats(0, 1), st.sampled_from([1, 2]))
def test_the_crop_holds_the_object_and_the_condition_lies_on_it(width, height, across, down, shrunk):
    x, y = round(across * (width - 40)), round(down * (height - 30))
    image = Image.new("RGB", (width, height))
    image.paste("white", (x, y, x + 40, y + 30))
    thing, size = tuple(shrunk * each for each in (x, y, x + 40, y + 30)), (shrunk * width, shrunk * height)
    example = Example("a.png", size, "cup", thing, ((0, 0, *size), thing), ("",))
    pixels, boxes = frame(image, example, 128, np.random.default_rng(0))
    assert boxes[0] == pytest.approx(Image.fromarray(pixels[..., 0] > 127).getbbox(), abs=1)
    assert boxes[0, 2:] - boxes[0, :2] == pytest.approx(np.array([40, 30]) * 128 / min(width, height), abs=1)


@pytest.mark.parametrize(
    ("size", "message"), [((100, 50), "annotated as 100×50"), ((0, 0), "as 0×0"), (None, "outside")]
)
def test_a_picture_other_than_the_annotated_one_is_unusable(size, message):
    with pytest.raises(InputError, match=message):
        frame(Image.new("RGB", (50, 100)), Example("a.png", size, "cup", CUP, (CUP, CUP), ("",)), 64, None)


def test_the_mask_is_the_boxes_themselves_not_the_box_around_them():
    expected = np.zeros((100, 100), bool)
    expected[10:90, 10:50] = expected[40:60, 60:80] = True
    assert np.array_equal(filled(torch.tensor([[PERSON, CUP]]), 100)[0, 0], expected)


def test_each_pass_shows_every_example_once_in_a_new_order_and_view(scenes):
    first, second = keys_at(range(50), 0, 50), keys_at(range(50, 100), 0, 50)
    orders = [[index for index, _ in keys] for keys in (first, second, keys_at(range(50), 1, 50))]
    assert all(sorted(order) == list(range(50)) for order in orders) and len(set(map(tuple, orders))) == 3
    data = Data(annotations=scenes / "trainval_hico.json", images=scenes / "images")
    views = Viewer(read_examples(data, "lora"), 64, seed=0)[[(0, 0), (0, 0), (0, 1)]]
    assert torch.equal(views.boxes[0], views.boxes[1]) and not torch.equal(views.boxes[0], views.boxes[2])


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_processes_and_passes_split_each_batch_between_them(size, passes, processes):
    batch = size * passes * processes
    parts = [share for k in range(processes) for share in shares(range(5, 6), batch, passes, k, processes)]
    assert sorted(position for part in parts for position in part) == list(range(5 * batch, 6 * batch))
