"""Turns annotation files into examples: an image, what to repaint in it, and where its object is."""

import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hoifast.boxes import Box, area
from hoifast.data import coco
from hoifast.data.checks import BAD_IMAGES_REMEDY
from hoifast.data.hico import Labelled, parse_hico
from hoifast.errors import InputError, Option
from hoifast.files import inside, load_json
from hoifast.training.settings import Data, Stage

log = logging.getLogger(__name__)

INSTANCE_AREA, PAIR_AREA = 300, 250  # the paper's limits in pixels: at least the first, and over the second


@dataclass(frozen=True, slots=True)
class Example:
    """Boxes are in the annotated image's pixels. Squares may reach beyond it."""

    image: str
    size: tuple[int, int] | None  # as annotated
    object: str
    condition: Box
    holes: tuple[Box, Box]  # together the mask, before it grows
    captions: tuple[str, ...]


@dataclass(frozen=True)
class Examples:
    items: list[Example]
    folder: Path
    digest: str  # of the examples and their files' sizes
    max_unusable: int  # how many more images may turn out unusable
    left_out: int = 0  # annotations whose object is a person, or too small


def read_examples(data: Data, stage: Stage, min_area: float | None = None) -> Examples:
    if not data.images.is_dir():
        raise InputError(f"there is no folder {data.images}: correct ", Option("images"), field="images")
    found, left_out = _annotated(data.annotations, stage, min_area)
    if data.captions:
        found = _captioned(found, coco.read_captions(data.captions), data.captions)
    found = list(dict.fromkeys(found))  # one caption makes the same example of a pair's several verbs

    paths = {name: inside(data.images, name) for name in dict.fromkeys(each.image for each in found)}
    sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
    missing, allowed = [name for name in paths if name not in sizes], int(data.max_bad * len(paths))
    if missing:
        count = f"{len(missing):,} of {len(paths):,} images, such as {missing[0]}, are not in {data.images}"
        if len(missing) > allowed or not sizes:
            raise InputError(f"{count}: ", BAD_IMAGES_REMEDY, field="images")
        log.warning("%s, and are left out", count)

    items, digest = [each for each in found if each.image in sizes], hashlib.sha256()
    for each in items:
        # Checkpoints keep this digest, so its form is part of their format.
        key_parts = each.image, sizes[each.image], each.object, each.condition, each.holes, each.captions
        digest.update(json.dumps(key_parts).encode())
    return Examples(items, data.images, digest.hexdigest(), allowed - len(missing), left_out)


def _annotated(path: Path, stage: Stage, min_area: float | None) -> tuple[list[Example], int]:
    content = load_json(path)
    if not coco.is_coco(content):
        images = parse_hico(content, path)
        found, total = list(_of_pairs(images, min_area)), sum(len(image.pairs) for image in images)
    elif stage == "controlnet":
        instances = coco.parse_instances(content, path)
        found, total = list(_of_instances(instances, min_area)), len(instances)
    else:
        raise InputError(f"{path} is in COCO's format, which has no interactions: give a HICO-DET file")
    if not found:
        cause = f"{path} has no object, people aside, that is large enough"
        raise InputError(f"{cause}: lower ", Option("min_area"), field="annotations")
    return found, total - len(found)


def _of_instances(instances: list[coco.Instance], min_area: float | None) -> Iterator[Example]:
    least = INSTANCE_AREA if min_area is None else min_area
    for each in instances:
        x1, y1, x2, y2 = each.box
        if each.category.lower() != "person" and each.area >= least and x2 > x1 and y2 > y1:
            x, y, half = (x1 + x2) / 2, (y1 + y2) / 2, max(x2 - x1, y2 - y1) / 2
            square = (x - half, y - half, x + half, y + half)
            caption = f"a photo of {'an' if each.category[0] in 'aeiou' else 'a'} {each.category}"
            yield Example(each.image, each.size, each.category, square, (square, square), (caption,))


def _of_pairs(images: list[Labelled], min_area: float | None) -> Iterator[Example]:
    for image in images:
        for pair in image.pairs:
            size, name = area(pair.object), pair.category.object
            if name != "person" and (size > PAIR_AREA if min_area is None else size > 0 and size >= min_area):
                holes = (pair.person, pair.object)
                yield Example(image.name, image.size, name, pair.object, holes, (pair.category.prompt,))


def _captioned(examples: list[Example], captions: dict[str, tuple[str, ...]], path: Path) -> list[Example]:
    names = dict.fromkeys(each.image for each in examples)
    bare = [name for name in names if not captions.get(name)]
    if len(bare) == len(names):
        raise InputError(f"{path} has no caption for any image, such as {bare[0]}: give their own captions")
    if bare:
        log.warning(f"{path} has no caption for {len(bare)} of {len(names)} images, which get the template")
    return [replace(each, captions=captions.get(each.image) or each.captions) for each in examples]
