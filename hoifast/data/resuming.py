"""Gives a stopped run the annotations that it began with.

Release 0.2.0 took faulty entries as they stood, and today's readers leave them out or correct them. A run
stores a digest of what it read, so 0.2.0's reading is used only where it is exactly that.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hoifast.boxes import Box
from hoifast.data import coco
from hoifast.data.categories import CATEGORIES, COCO_IDS, VERBS, find
from hoifast.data.hico import Json, Labelled, Pair, parse_hico
from hoifast.errors import InputError
from hoifast.files import load_json

log = logging.getLogger(__name__)

T = TypeVar("T")


class Readers(NamedTuple):
    pairs: Callable[[Any, Path], list[Labelled]] = parse_hico
    instances: Callable[[Any, Path], list[coco.Instance]] = coco.parse_instances
    captions: Callable[[Path], dict[str, tuple[str, ...]]] = coco.read_captions


TODAY = Readers()


def as_begun(read: Callable[[Readers], T], digest: Callable[[T], str], stored: str | None) -> T:
    """What `read` gives with today's readers, unless only 0.2.0's give the run's `stored` digest."""

    def earlier() -> T | None:
        with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
            if stored and digest(found := read(Readers(_pairs, _instances, _captions))) == stored:
                log.warning(
                    "Release 0.2.0 began this run, so it keeps the faulty annotations that a new run would "
                    "leave out or correct."
                )
                return found
        return None

    try:
        today = read(TODAY)
    except InputError:
        if found := earlier():
            return found
        raise
    return today if stored in (None, digest(today)) else earlier() or today


def pairs_as_stated(path: Path) -> list[Labelled]:
    """For a run that is known to have read this very file with 0.2.0."""
    content = load_json(path)
    return as_begun(lambda readers: readers.pairs(content, path), repr, repr(_pairs(content, path)))


def _pairs(content: Any, _: Path) -> list[Labelled]:
    if isinstance(content, list):
        return list(map(_from_ppdm, content))
    images = []
    for name, size, entry in zip(content["filenames"], content["size"], content["annotation"], strict=True):
        rows = zip(entry["boxes_h"], entry["boxes_o"], entry["hoi"], strict=True)
        pairs = tuple(Pair(_box(*person), _box(*thing), CATEGORIES[int(k)]) for person, thing, k in rows)
        images.append(Labelled(name, pairs, size and (int(size[0]), int(size[1]))))
    return images


def _from_ppdm(entry: Json) -> Labelled:
    boxes, pairs = dict(enumerate(entry["annotations"])), []
    for link in entry["hoi_annotation"]:
        person, thing = (boxes.get(int(link[end])) for end in ("subject_id", "object_id"))
        if person is None or thing is None:
            continue
        if "hoi_category_id" in link:
            category = CATEGORIES[int(link["hoi_category_id"]) - 1]
        else:
            (name,) = (name for name, number in COCO_IDS.items() if number == int(thing["category_id"]))
            if (named := find(VERBS[int(link["category_id"]) - 1], name)) is None:
                raise LookupError
            category = named
        pairs.append(Pair(_box(*person["bbox"]), _box(*thing["bbox"]), category))
    size = (int(entry["width"]), int(entry["height"])) if {"width", "height"} <= entry.keys() else None
    return Labelled(entry["file_name"], tuple(pairs), size)


def _box(*numbers: float) -> Box:
    x1, y1, x2, y2 = map(float, numbers)
    return max(x1 - 1, 0), max(y1 - 1, 0), x2, y2


def _instances(content: Json, _: Path) -> list[coco.Instance]:
    images, categories = ({each["id"]: each for each in content[key]} for key in ("images", "categories"))
    instances = []
    for each in content["annotations"]:
        if each.get("iscrowd") in (None, 0, "0"):
            image, (x, y, width, height) = images[each["image_id"]], map(float, each["bbox"])
            size, name = (int(image["width"]), int(image["height"])), categories[each["category_id"]]["name"]
            area = width * height if each.get("area") is None else float(each["area"])
            instances.append(
                coco.Instance(image["file_name"], size, name, (x, y, x + width, y + height), area)
            )
    return instances


def _captions(path: Path) -> dict[str, tuple[str, ...]]:
    if not coco.is_coco(content := load_json(path)):
        return coco.read_captions(path)
    names = {each["id"]: each["file_name"] for each in content["images"]}
    found: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for each in content["annotations"]:
        if caption := each["caption"].strip():
            found[names[each["image_id"]]] += (caption,)
    return dict(found)
