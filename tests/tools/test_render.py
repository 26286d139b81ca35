import json

import numpy as np
import PIL.Image
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from tools.mini.render.datasets import write_dataset
from tools.mini.render.defects import spoil
from tools.mini.render.figure import JOINT_NAMES
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import box_of, render
from tools.mini.render.shapes import Part, line, paint

each_interaction = pytest.mark.parametrize("interaction", INTERACTIONS, ids=lambda each: each.captions[0])


def distance_to(mask, point):
    return np.hypot(*(np.argwhere(mask)[:, ::-1] - point).T).min()


def test_a_seed_fixes_the_scene():
    first, again, other = render(7), render(7), render(8)
    assert np.array_equal(first.image, again.image) and np.array_equal(first.joints, again.joints)
    assert not np.array_equal(first.image, other.image)


def test_paint_and_parts_agree_on_where_a_shape_is():
    image, parts = paint(np.zeros((32, 48, 3), np.uint8), [line((30, 11), 12, (255, 0, 0), Part.HEAD)])
    for weights in image[..., 0], parts == Part.HEAD:
        centre = np.average(np.argwhere(np.ones((32, 48))), axis=0, weights=weights.ravel())
        assert centre == pytest.approx([11, 30], abs=0.1)
        assert weights.sum() / weights.max() == pytest.approx(np.pi * 6**2, rel=0.05)


@each_interaction
def test_the_labels_agree_with_each_other(interaction):
    for seed in range(20):
        scene = render(seed, interaction)
        covered = scene.person_mask | scene.object_mask
        x, y = np.rint(scene.joints[:, :2]).astype(int).T
        in_view = scene.joints[:, 2] == 2
        assert not (scene.person_mask & scene.object_mask).any()
        assert covered[y, x].all()
        assert in_view.sum() >= 8 and scene.person_mask[y, x][in_view].all()
        assert covered.sum() == covered[1:-1, 1:-1].sum(), "something leaves the frame"
        assert min(distance_to(scene.object_mask, joint[:2]) for joint in scene.joints) < 10


@each_interaction
def test_the_side_in_view_follows_the_way_the_figure_faces(interaction):
    ways = set()
    for seed in range(12):
        joints = dict(zip(JOINT_NAMES, render(seed, interaction).joints, strict=True))
        faces_right = joints["nose"][0] > joints["left_ear"][0]
        near, far = ("right", "left") if faces_right else ("left", "right")
        assert (joints[f"{near}_shoulder"][2], joints[f"{far}_shoulder"][2]) == (2, 1)
        ways.add(faces_right)
    assert len(ways) == 2


def test_size_scales_the_same_scene():
    small, large = render(3), render(3, size=256)
    assert large.image.shape == (256, 256, 3)
    assert large.joints[:, :2] == pytest.approx(2 * small.joints[:, :2])
    assert box_of(large.object_mask) == pytest.approx(2 * np.array(box_of(small.object_mask)), abs=2)


def test_soundness_falls_where_the_picture_is_spoilt():
    changes = {True: [], False: []}
    for seed in range(60):
        spoilt, whole = spoil(seed), render(seed)
        changed = np.abs(spoilt.scene.image.astype(int) - whole.image).mean(axis=-1)
        for (x, y, _), soundness in zip(whole.joints.round().astype(int), spoilt.soundness, strict=True):
            if not 0.5 < soundness < 1:
                changes[soundness == 1].append(changed[max(y - 6, 0) : y + 7, max(x - 6, 0) : x + 7].mean())
    assert np.mean(changes[False]) > 5 * np.mean(changes[True])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    scenes = [render(seed, interaction) for seed, interaction in enumerate(INTERACTIONS)]
    write_dataset(folder, scenes)
    return folder, scenes


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_pycocotools_reads_the_scenes_back(dataset):
    folder, scenes = dataset
    coco, captions = COCO(folder / "coco_instances.json"), COCO(folder / "coco_captions.json")
    for image_id, scene in zip(coco.getImgIds(), scenes, strict=True):
        with PIL.Image.open(folder / "images" / coco.imgs[image_id]["file_name"]) as image:
            assert np.array_equal(image, scene.image)
        person, thing = coco.imgToAnns[image_id]
        for instance, mask in (person, scene.person_mask), (thing, scene.object_mask):
            assert np.array_equal(coco.annToMask(instance), mask)
            assert instance["bbox"] == coco_mask.toBbox(coco.annToRLE(instance)).tolist()
            assert instance["area"] == coco_mask.area(coco.annToRLE(instance))
        assert np.reshape(person["keypoints"], (17, 3)) == pytest.approx(scene.joints, abs=0.01)
        assert captions.imgToAnns[image_id][0]["caption"].endswith(coco.cats[thing["category_id"]]["name"])


def test_both_hico_files_hold_the_same_pairs(dataset):
    folder, scenes = dataset
    lists = json.loads((folder / "instances_train2015.json").read_text())
    ppdm = json.loads((folder / "trainval_hico.json").read_text())
    assert lists["filenames"] == [entry["file_name"] for entry in ppdm]
    for pairs, entry, scene in zip(lists["annotation"], ppdm, scenes, strict=True):
        assert len(pairs["hoi"]) == len(entry["hoi_annotation"]) > 0
        for k, hoi in enumerate(entry["hoi_annotation"]):
            assert (hoi["category_id"], hoi["hoi_category_id"]) == (pairs["verb"][k] + 1, pairs["hoi"][k] + 1)
            assert entry["annotations"][hoi["subject_id"]] == {"bbox": pairs["boxes_h"][k], "category_id": 1}
            assert entry["annotations"][hoi["object_id"]]["bbox"] == pairs["boxes_o"][k]
        rows, columns = np.nonzero(scene.object_mask)
        assert pairs["boxes_o"][0] == [columns.min() + 1, rows.min() + 1, columns.max() + 1, rows.max() + 1]
    ride_bicycle = lists["annotation"][0]
    assert (ride_bicycle["hoi"][0], ride_bicycle["verb"][0], ride_bicycle["object"][0]) == (18, 76, 9)
    ids = [[hoi["hoi_category_id"] for hoi in entry["hoi_annotation"]] for entry in ppdm]
    assert ids == [[19, 20, 21], [140, 142], [496], [494], [578], [507, 509]]
