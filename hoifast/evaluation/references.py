"""The real references: HICO-DET's pictures, each cropped to the union box of one pair."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hoifast.boxes import Box, area, union
from hoifast.data.checks import Omissions
from hoifast.data.hico import Labelled, read_hico
from hoifast.errors import InputError, Option
from hoifast.evaluation import OnCount, count
from hoifast.evaluation.interactions import HICO, Interaction
from hoifast.evaluation.manifest import is_damaged_png
from hoifast.files import inside
from hoifast.imaging import png
from hoifast.perception.naming import words
from hoifast_engines.digests import file_digest


class Crop(NamedTuple):
    image: Labelled
    box: Box
    name: str  # CATEGORY/NAME.png


@dataclass(frozen=True)
class References:
    annotations: Path
    images: Path
    limit: int = 200  # for each category

    @property
    def identity(self) -> dict[str, Any]:
        return {"annotations": file_digest(self.annotations)[:16], "references": self.limit}

    def plan(self, categories: Iterable[Interaction]) -> list[Crop]:
        """A picture gives a category its largest pair. The choice does not depend on the file's order."""
        images = read_hico(self.annotations)
        wanted = {each.name for each in categories}
        found: dict[str, list[Crop]] = defaultdict(list)
        for image, stem in zip(images, file_stems(images), strict=True):
            boxes = [(union(pair.person, pair.object), HICO[pair.category.id - 1]) for pair in image.pairs]
            largest = {each.name: box for box, each in sorted(boxes, key=lambda entry: area(entry[0]))}
            for category in wanted.intersection(largest):
                found[category].append(Crop(image, largest[category], f"{category}/{stem}.png"))
        crops = [
            crop
            for name in sorted(found)
            for crop in sorted(found[name], key=lambda crop: shuffle_key(crop.name))[: self.limit]
        ]
        check_pictures([crop.image for crop in crops], self.annotations, self.images)
        return crops

    def write(self, crops: Sequence[Crop], folder: Path, progress: OnCount | None) -> None:
        """Crops what `folder` lacks. Pictures that cannot be used are counted and logged."""
        omissions = Omissions(self.annotations, "chosen references")
        for done, (image, box, name) in enumerate(crops, start=1):
            path = folder / name
            if not path.exists() or is_damaged_png(path):
                with omissions.at(image.name):
                    picture, (x1, y1, x2, y2) = image.read_photo(inside(self.images, image.name)), box
                    right, bottom = min(math.ceil(x2), picture.width), min(math.ceil(y2), picture.height)
                    png.write(picture.crop((int(x1), int(y1), right, bottom)), path)
            count(progress, "cropping", done, len(crops))
        omissions.report(len(crops))


def check_pictures(chosen: Sequence[Labelled], annotations: Path, folder: Path) -> None:
    """Refuses, before any work, a choice that is empty or a folder that lacks many of its pictures."""
    if not chosen:
        raise InputError(f"{annotations} has no pair of the chosen categories: give another file")
    names = list(dict.fromkeys(image.name for image in chosen))
    omissions = Omissions(annotations, "chosen pictures")
    for name in names:
        if not inside(folder, name).is_file():
            omissions.add(f"it is not in {folder}", name)
    omissions.check(len(names), "give ", Option("images"), " the folder that holds them all")


def file_stems(images: Sequence[Labelled]) -> list[str]:
    """A different, safe name for each image. Of "a/1.png" and "a_1.png", the later gains a digest."""
    stems = {image.name: "_".join(words(image.name.rsplit(".", 1)[0]))[-60:] for image in images}
    first = {stems[name]: name for name in sorted(stems, reverse=True)}
    distinct = {
        name: stem if first[stem] == name else f"{stem}-{shuffle_key(name).hex()[:8]}"
        for name, stem in stems.items()
    }
    return [distinct[image.name] for image in images]


def shuffle_key(name: str) -> bytes:
    """Sorting by it gives a random order that is the same on every machine."""
    return hashlib.sha256(name.encode()).digest()
