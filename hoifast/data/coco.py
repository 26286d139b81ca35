"""Reads COCO's instances and captions."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, FiniteFloat, PositiveInt, TypeAdapter, ValidationError

from hoifast.errors import InputError
from hoifast.files import load_json

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Instance:
    image: str
    size: tuple[int, int]  # the image's width and height
    category: str
    box: tuple[float, float, float, float]  # x1, y1, x2, y2
    area: float  # of the segment, or of the box where the file has none


# The files' own records. Other keys are ignored, the segments among them.
@dataclass(slots=True)
class _Named:
    id: int | str
    file_name: str


@dataclass(slots=True)
class _Image(_Named):
    width: PositiveInt
    height: PositiveInt


@dataclass(slots=True)
class _Category:
    id: int | str
    name: Annotated[str, Field(min_length=1)]


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x, y, width, height
    area: FiniteFloat | None = None
    iscrowd: bool = False


@dataclass(slots=True)
class _Caption:
    image_id: int | str
    caption: Annotated[str, Field(min_length=0)]


@dataclass
class _Instances:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass
class _Captions:
    images: list[_Named]
    annotations: list[_Caption]


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and "annotations" in content


def parse_instances(content: Any, path: Path) -> list[Instance]:
    """The single objects of the file at `path`, whose JSON is `content`. Crowds are left out."""
    file = _validated(_Instances, content, path, "COCO instances, such as instances_train2017.json")
    images, names = {each.id: each for each in file.images}, {each.id: each.name for each in file.categories}
    instances = []
    for each in file.annotations:
        image = _listed(images, each.image_id, "image", path)
        name = _listed(names, each.category_id, "category", path)
        x, y, width, height = each.bbox
        area = width * height if each.area is None else each.area
        if not each.iscrowd:
            box = (x, y, x + width, y + height)
            instances.append(Instance(image.file_name, (image.width, image.height), name, box, area))
    return instances


def read_captions(path: Path) -> dict[str, tuple[str, ...]]:
    """Captions by image name, from COCO's format or from `{"name.jpg": "caption" or [captions]}`."""
    content, wanted = load_json(path), 'COCO captions or {"name.jpg": "caption", ...}'
    found: dict[str, list[str]] = defaultdict(list)
    if is_coco(content):
        file = _validated(_Captions, content, path, wanted)
        names = {each.id: each.file_name for each in file.images}
        for each in file.annotations:
            found[_listed(names, each.image_id, "image", path)].append(each.caption)
    else:
        for name, texts in _validated(dict[str, str | list[str]], content, path, wanted).items():
            found[name] = [texts] if isinstance(texts, str) else texts
    return {name: tuple(filter(None, map(str.strip, texts))) for name, texts in found.items()}


def _validated(kind: type[T], content: Any, path: Path, wanted: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the top level"
        raise InputError(f"{path} is malformed at {place} ({fault['msg'].lower()}): give {wanted}") from None


def _listed(table: dict[int | str, T], key: int | str, kind: str, path: Path) -> T:
    if key not in table:
        raise InputError(f"{path} annotates {kind} {key!r} but does not list it: correct the file")
    return table[key]
