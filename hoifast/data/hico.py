"""Reads and writes HICO-DET's annotations, in fredzzhang's layout and in that of PPDM, QPIC and GEN-VLKT.

Both keep HICO-DET's own coordinates, which count from 1 and include x2 and y2.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoifast.boxes import Box, iou
from hoifast.data.categories import CATEGORIES, COCO_IDS, OBJECTS, VERBS, Category, find
from hoifast.errors import InputError
from hoifast.files import load_json

Json = dict[str, Any]
_OBJECT_NAMES = {number: name for name, number in COCO_IDS.items()}
_VERB_NAMES = dict(enumerate(VERBS, start=1))
_BY_INDEX = dict(enumerate(CATEGORIES))


@dataclass(frozen=True, slots=True)
class Pair:
    person: Box
    object: Box
    category: Category


@dataclass(frozen=True, slots=True)
class Labelled:
    name: str
    pairs: tuple[Pair, ...]
    size: tuple[int, int] | None = None  # (width, height), which PPDM's files need not state


def read_hico(path: str | Path) -> list[Labelled]:
    content = load_json(path)
    if isinstance(content, list):
        entries: Iterator[Labelled] = map(_from_ppdm, content)
    elif isinstance(content, dict) and "filenames" in content:
        entries = _from_fredzzhang(content)
    else:
        raise InputError(
            f"{path} holds no HICO-DET annotations: give a file laid out as instances_train2015.json or "
            "trainval_hico.json is"
        )
    images: list[Labelled] = []
    try:
        images.extend(entries)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks or does not know {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"image {len(images) + 1} of {path} is not laid out as HICO-DET's are ({cause}): correct it"
        ) from None
    return images


def _box(numbers: Sequence[float]) -> Box:
    x1, y1, x2, y2 = map(float, numbers)
    if not math.isfinite(x1 + y1 + x2 + y2):
        raise ValueError(f"the box {numbers} is not finite")
    return max(x1 - 1, 0), max(y1 - 1, 0), x2, y2


def _corners(box: Box) -> list[float]:
    return [int(value) if value % 1 == 0 else value for value in (box[0] + 1, box[1] + 1, *box[2:])]


def _labelled(name: str, pairs: Iterable[Pair], size: Sequence[int] | None) -> Labelled:
    if not isinstance(name, str):
        raise TypeError(f"the file name {name!r} is no text")
    if size is None:
        return Labelled(name, tuple(pairs))
    width, height = map(int, size)
    return Labelled(name, tuple(pairs), (width, height))


def _from_fredzzhang(content: Json) -> Iterator[Labelled]:
    for name, size, entry in zip(content["filenames"], content["size"], content["annotation"], strict=True):
        rows = zip(entry["boxes_h"], entry["boxes_o"], entry["hoi"], strict=True)
        yield _labelled(name, (Pair(_box(h), _box(o), _BY_INDEX[hoi]) for h, o, hoi in rows), size)


def _from_ppdm(entry: Json) -> Labelled:
    boxes, pairs = dict(enumerate(entry["annotations"])), []
    for link in entry["hoi_annotation"]:
        # The published files hold a few ids of boxes that are not there, which their own loaders skip too.
        person, thing = (boxes.get(int(link[end])) for end in ("subject_id", "object_id"))
        if person is not None and thing is not None:
            if "hoi_category_id" in link:
                category = _BY_INDEX[int(link["hoi_category_id"]) - 1]
            else:
                names = _VERB_NAMES[int(link["category_id"])], _OBJECT_NAMES[int(thing["category_id"])]
                if (named := find(*names)) is None:
                    raise ValueError(f"{' '.join(names)!r} is none of its categories")
                category = named
            pairs.append(Pair(_box(person["bbox"]), _box(thing["bbox"]), category))
    size = (entry["width"], entry["height"]) if "width" in entry and "height" in entry else None
    return _labelled(entry["file_name"], pairs, size)


def to_ppdm(image: Labelled) -> Json:
    """One entry of the file's list. Pairs that share a box share its entry."""
    boxes: dict[tuple[Box, str], int] = {}
    links = [
        {
            "subject_id": boxes.setdefault((pair.person, "person"), len(boxes)),
            "object_id": boxes.setdefault((pair.object, pair.category.object), len(boxes)),
            "category_id": VERBS.index(pair.category.verb) + 1,
            "hoi_category_id": pair.category.id,
        }
        for pair in image.pairs
    ]
    return {
        "file_name": image.name,
        **(dict(zip(("width", "height"), image.size, strict=True)) if image.size else {}),
        "annotations": [{"bbox": _corners(box), "category_id": COCO_IDS[name]} for box, name in boxes],
        "hoi_annotation": links,
    }


def to_fredzzhang(images: Sequence[Labelled]) -> Json:
    ids = {c: [c.id - 1, OBJECTS.index(c.object), VERBS.index(c.verb)] for c in CATEGORIES}

    def entry(pairs: Sequence[Pair]) -> Json:
        return {
            "boxes_h": [_corners(pair.person) for pair in pairs],
            "boxes_o": [_corners(pair.object) for pair in pairs],
            **{key: [ids[p.category][k] for p in pairs] for k, key in enumerate(("hoi", "object", "verb"))},
        }

    return {
        "filenames": [image.name for image in images],
        "size": [image.size for image in images],
        "annotation": [entry(image.pairs) for image in images],
        "empty": [index for index, image in enumerate(images) if not image.pairs],
        "objects": [name.replace(" ", "_") for name in OBJECTS],
        "verbs": list(VERBS),
        "correspondence": list(ids.values()),
        "rare": [c.id - 1 for c in CATEGORIES if c.train_pairs < 10],
        "non_rare": [c.id - 1 for c in CATEGORIES if c.train_pairs >= 10],
    }


def group_pairs(pairs: Iterable[Pair]) -> list[tuple[Pair, ...]]:
    """HICO-DET boxes a couple anew for each of its verbs. A group is the pairs that match its first one."""
    groups: list[list[Pair]] = []
    for pair in pairs:
        for group in groups:
            first = group[0]
            if first.category.object == pair.category.object and (
                min(iou(first.person, pair.person), iou(first.object, pair.object)) > 0.5
            ):
                group.append(pair)
                break
        else:
            groups.append([pair])
    return [tuple(group) for group in groups]
