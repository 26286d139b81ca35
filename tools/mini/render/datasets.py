"""Writes scenes as a data set, annotated in COCO's format and in both of HICO-DET's."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from hoifast.data.hico import Labelled, Pair, to_fredzzhang, to_ppdm
from tools.mini.render.figure import JOINT_NAMES
from tools.mini.render.interactions import CATEGORIES, PERSON
from tools.mini.render.scene import Scene, box_of

Json = dict[str, Any]


def _run_lengths(mask: NDArray[np.bool_]) -> Json:
    """COCO's uncompressed RLE: runs down the columns, the first of them of zeros."""
    changes = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def _coco_instance(number: int, image_id: int, category_id: int, mask: NDArray[np.bool_]) -> Json:
    x1, y1, x2, y2 = box_of(mask)
    return {
        "id": number,
        "image_id": image_id,
        "category_id": category_id,
        "segmentation": _run_lengths(mask),
        "area": int(mask.sum()),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "iscrowd": 0,
    }


def _coco_images(scenes: dict[str, Scene]) -> list[Json]:
    return [
        {"id": k, "file_name": name, "height": scene.image.shape[0], "width": scene.image.shape[1]}
        for k, (name, scene) in enumerate(scenes.items(), start=1)
    ]


def coco_instances(scenes: dict[str, Scene]) -> Json:
    annotations = []
    for k, scene in enumerate(scenes.values(), start=1):
        person = _coco_instance(2 * k - 1, k, PERSON.coco_id, scene.person_mask)
        keypoints = [value for x, y, flag in scene.joints.round(2).tolist() for value in (x, y, int(flag))]
        annotations.append({**person, "keypoints": keypoints, "num_keypoints": len(scene.joints)})
        annotations.append(_coco_instance(2 * k, k, scene.interaction.object.coco_id, scene.object_mask))
    categories = [{"id": category.coco_id, "name": category.name} for category in CATEGORIES]
    categories[CATEGORIES.index(PERSON)]["keypoints"] = JOINT_NAMES
    return {"info": {}, "images": _coco_images(scenes), "annotations": annotations, "categories": categories}


def coco_captions(scenes: dict[str, Scene]) -> Json:
    annotations = [
        {"id": k, "image_id": k, "caption": scene.interaction.captions[1]}
        for k, scene in enumerate(scenes.values(), start=1)
    ]
    return {"info": {}, "images": _coco_images(scenes), "annotations": annotations}


def _labelled(scenes: dict[str, Scene]) -> Iterator[Labelled]:
    for name, scene in scenes.items():
        person, thing = box_of(scene.person_mask), box_of(scene.object_mask)
        pairs = tuple(Pair(person, thing, category) for category in scene.interaction.categories)
        yield Labelled(name, pairs, scene.image.shape[1::-1])


def hico_fredzzhang(scenes: dict[str, Scene]) -> Json:
    return to_fredzzhang(list(_labelled(scenes)))


def hico_ppdm(scenes: dict[str, Scene]) -> list[Json]:
    return [to_ppdm(image) for image in _labelled(scenes)]


ANNOTATION_FILES = {
    "coco_instances.json": coco_instances,
    "coco_captions.json": coco_captions,
    "instances_train2015.json": hico_fredzzhang,
    "trainval_hico.json": hico_ppdm,
}


def write_dataset(folder: Path, scenes: Iterable[Scene]) -> None:
    """Writes `images/` and each of ANNOTATION_FILES."""
    named = {f"mini_{k:08d}.png": scene for k, scene in enumerate(scenes, start=1)}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, scene in named.items():
        PIL.Image.fromarray(scene.image).save(folder / "images" / name)
    for name, annotate in ANNOTATION_FILES.items():
        (folder / name).write_text(json.dumps(annotate(named)))
