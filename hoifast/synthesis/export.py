"""Writes a data set's annotation files from its ledger, an entry at a time, so that memory stays level."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, TextIO

from hoifast.boxes import area
from hoifast.data.categories import COCO_IDS
from hoifast.data.hico import OBJECT_NAMES, Json, to_ppdm
from hoifast.synthesis.folder import DatasetFolder
from hoifast.synthesis.ledger import Record
from hoifast_engines.storage import atomic_write

PPDM, COCO = "annotations/trainval_hico.json", "annotations/coco_instances.json"


def write_annotations(folder: DatasetFolder) -> None:
    with atomic_write(folder.path / PPDM) as scratch, scratch.open("w") as file:
        _dump(file, (to_ppdm(record.labelled) | _origin(record) for record in folder.present()))
    with atomic_write(folder.path / COCO) as scratch, scratch.open("w") as file:
        info = {"description": "Synthetic images, labelled by a detector", "settings": folder.settings}
        file.write(f'{{"info": {json.dumps(info)}, "licenses": [],\n"categories": ')
        _dump(file, ({"id": id, "name": name} for id, name in sorted(OBJECT_NAMES.items())))
        file.write(', "images": ')
        _dump(file, _coco_images(folder))
        file.write(', "annotations": ')
        _dump(file, _coco_boxes(folder))
        file.write("}\n")


def _origin(record: Record) -> Json:
    return {"synthesis": record.model_dump(include={"source", "seed", "prompt", "scores"})}


def _coco_images(folder: DatasetFolder) -> Iterator[Json]:
    for number, record in enumerate(folder.present(), start=1):
        size = dict(zip(("width", "height"), record.size or (), strict=True))
        yield {"id": number, "file_name": record.file_name, **size, **_origin(record)}


def _coco_boxes(folder: DatasetFolder) -> Iterator[Json]:
    ids = count(1)
    for number, record in enumerate(folder.present(), start=1):
        for box, name in record.labelled.boxes:
            x1, y1, x2, y2 = box
            yield {
                "id": next(ids),
                "image_id": number,
                "category_id": COCO_IDS[name],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": area(box),
                "iscrowd": 0,
            }


def _dump(file: TextIO, entries: Iterable[Any]) -> None:
    file.write("[")
    file.writelines(f"{',' * bool(index)}\n{json.dumps(entry)}" for index, entry in enumerate(entries))
    file.write("\n]\n")
