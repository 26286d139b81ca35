"""The real references: HICO-DET's pictures, each cropped to the union box of one pair."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hoifast.boxes import Box, area, union
from hoifast.data.hico import read_hico
from hoifast.errors import InputError
from hoifast.evaluation.interactions import HICO, Interaction
from hoifast.files import inside
from hoifast.imaging import png
from hoifast.imaging.reading import read_image
from hoifast.perception.naming import words
from hoifast_engines.digests import file_digest


class Crop(NamedTuple):
    source: Path
    size: tuple[int, int] | None  # that the annotation gives the source
    box: Box
    name: str  # CATEGORY/NAME.png

    def write(self, folder: Path) -> None:
        picture = read_image(self.source, may_turn=self.size is not None)
        if self.size not in (None, picture.size):
            raise InputError(f"{self.source} has the size {picture.size}, and its annotation {self.size}")
        x1, y1, x2, y2 = self.box
        box = int(x1), int(y1), min(math.ceil(x2), picture.width), min(math.ceil(y2), picture.height)
        if not area(box):
            raise InputError(f"the pair in {self.source} lies outside the picture")
        png.write(picture.crop(box), folder / self.name)


@dataclass(frozen=True)
class References:
    annotations: Path
    images: Path
    limit: int = 200  # for each category

    @property
    def identity(self) -> dict[str, Any]:
        return {"--annotations": file_digest(self.annotations)[:16], "--references": self.limit}

    def plan(self, categories: Iterable[Interaction]) -> list[Crop]:
        """A picture gives a category its largest pair. The choice does not depend on the file's order."""
        wanted = {each.name for each in categories}
        found: dict[str, list[Crop]] = defaultdict(list)
        for image in read_hico(self.annotations):
            boxes = [(union(pair.person, pair.object), HICO[pair.category.id - 1]) for pair in image.pairs]
            largest = {each.name: box for box, each in sorted(boxes, key=lambda entry: area(entry[0]))}
            for category in wanted.intersection(largest):
                stem = "_".join(words(image.name.rsplit(".", 1)[0]))[-60:]
                source = inside(self.images, image.name)
                found[category].append(Crop(source, image.size, largest[category], f"{category}/{stem}.png"))
        crops = [crop for name in sorted(found) for crop in sorted(found[name], key=_lot)[: self.limit]]
        if not crops:
            raise InputError(f"{self.annotations} has no pair of the chosen categories: give another file")
        if not any(crop.source.is_file() for crop in crops):
            raise InputError(
                f"there is no {crops[0].source}: give --images the folder that holds the pictures"
            )
        return crops


def _lot(crop: Crop) -> bytes:
    """A random order that is the same on every machine."""
    return hashlib.sha256(crop.name.encode()).digest()


def write_crops(crops: Iterable[Crop], folder: Path) -> Iterator[str | None]:
    """Yields for each crop why it was skipped, or None."""
    for crop in crops:
        try:
            if not (folder / crop.name).exists():
                crop.write(folder)
        except InputError as error:
            yield str(error)
        else:
            yield None
