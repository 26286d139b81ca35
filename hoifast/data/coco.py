"""Reads COCO's instances and captions."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, FiniteFloat

from hoifast.boxes import Box
from hoifast.data.checks import Omissions, Unusable, checked_box, image_size, validated
from hoifast.errors import InputError
from hoifast.files import load_json

log = logging.getLogger(__name__)

Listed = TypeVar("Listed", "_Image", "_Category")
Id = Annotated[int | str, Field(union_mode="left_to_right")]  # 7 and "7" are one id


@dataclass(frozen=True, slots=True)
class Instance:
    image: str
    size: tuple[int, int] | None  # the image's width and height, if the file states them
    category: str
    box: Box
    area: float  # of the segment, or of the box where the file has none


# The files' own records. Other keys are ignored, the segments among them.
@dataclass(slots=True)
class _Image:
    id: Id
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


@dataclass(slots=True)
class _Category:
    id: Id
    name: str


@dataclass(slots=True)
class _Annotation:
    image_id: Id
    category_id: Id | None = None
    bbox: tuple[float, ...] | None = None  # x, y, width, height
    area: FiniteFloat | None = None
    iscrowd: bool | None = False
    attributes: Any = None

    @property
    def is_crowd(self) -> bool:
        """CVAT, which gives every annotation the attribute "occluded", sets iscrowd on each brush mask."""
        is_from_cvat = isinstance(self.attributes, dict) and "occluded" in self.attributes
        return bool(self.iscrowd) and not is_from_cvat


@dataclass(slots=True)
class _Caption:
    image_id: Id
    caption: str | None


@dataclass
class _Instances:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass
class _Captions:
    images: list[_Image]
    annotations: list[_Caption]


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and "annotations" in content


def parse_instances(content: Any, path: Path) -> list[Instance]:
    """The single objects of the file at `path`, whose JSON is `content`.

    Crowds and unusable annotations are left out and logged. A file with many unusable ones is refused.
    """
    file = validated(_Instances, content, path, "COCO instances, such as instances_train2017.json")
    images = _by_id(file.images, {each.image_id for each in file.annotations}, "image", path)
    categories = _by_id(file.categories, {each.category_id for each in file.annotations}, "category", path)
    singles = [(index, each) for index, each in enumerate(file.annotations) if not each.is_crowd]
    if crowds := len(file.annotations) - len(singles):
        if not singles:
            raise InputError(f"{path} marks every object as a crowd: set iscrowd to 0 for single objects")
        log.warning(f"{crowds:,} of the {len(file.annotations):,} objects in {path} are left out as crowds.")

    instances, omissions = [], Omissions(path, "objects")
    for index, each in singles:
        with omissions.at(f"annotations.{index}"):
            image = _listed(images, each.image_id, "image")
            name = " ".join(_listed(categories, each.category_id, "category").name.split())
            if not name:
                raise Unusable("its category has an empty name", f"category {each.category_id!r}")
            if each.bbox is None or len(each.bbox) != 4 or min(each.bbox[2:]) <= 0:
                raise Unusable("it has no bbox with a width and a height")
            (x, y, width, height), size = each.bbox, image_size(image.width, image.height)
            box = checked_box((x, y, x + width, y + height), size, "x, y, width, height")
            instances.append(Instance(image.file_name, size, name, box, each.area or width * height))
    omissions.report(len(singles))
    return instances


def read_captions(path: Path) -> dict[str, tuple[str, ...]]:
    """Captions by image name, from COCO's format or from `{"name.jpg": "caption" or [captions]}`."""
    content, wanted = load_json(path), 'COCO captions or {"name.jpg": "caption", ...}'
    found: dict[str, list[str]] = defaultdict(list)
    if is_coco(content):
        file, omissions = validated(_Captions, content, path, wanted), Omissions(path, "captions")
        images = _by_id(file.images, {each.image_id for each in file.annotations}, "image", path)
        for index, each in enumerate(file.annotations):
            with omissions.at(f"annotations.{index}"):
                found[_listed(images, each.image_id, "image").file_name].append(each.caption or "")
        omissions.report(len(file.annotations))
    else:
        for name, texts in validated(dict[str, str | list[str]], content, path, wanted).items():
            found[name] = [texts] if isinstance(texts, str) else texts
    return {name: tuple(filter(None, map(str.strip, texts))) for name, texts in found.items()}


def _by_id(entries: Collection[Listed], used: Iterable[Any], kind: str, path: Path) -> dict[Any, Listed]:
    """Refuses the faults of numbering that would give annotations to the wrong entries."""
    table = {each.id: each for each in entries}
    if twice := Counter(each.id for each in entries if each != table[each.id]):
        raise InputError(f"{path} has more than one {kind} with the id {next(iter(twice))!r}: renumber them")
    numbers = {each for each in used if isinstance(each, int)}
    for shift in (1, -1) if numbers - table.keys() else ():
        if all(number + shift in table for number in numbers):
            raise InputError(
                f"{path} annotates {kind} {min(numbers - table.keys())} but does not list it, and every "
                f"{kind}_id seems to be too {'low' if shift > 0 else 'high'} by one: correct the file"
            )
    return table


def _listed(table: dict[Any, Listed], key: Any, kind: str) -> Listed:
    if key not in table:
        raise Unusable(f"the file does not list its {kind}", f"{kind} {key!r}")
    return table[key]
