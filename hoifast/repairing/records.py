"""Regions, their candidates, and the result of a repair. Nothing here needs a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Literal, Self

import numpy as np
from PIL import Image, ImageChops

from hoifast.boxes import Box, area
from hoifast.errors import InputError
from hoifast.imaging.composite import Composite, Patch, PixelBox, Size

MAX_REPAINTS = 8  # crops in one picture
NOT_STORED = "Stored settings do not hold a critic or regions, so they will not repeat this repair."
Outcome = Literal["repaired", "left alone", "could not be judged"]


@dataclass(frozen=True, eq=False)
class Region:
    """A part of a picture that is repainted, and then judged by itself."""

    name: str
    box: Box
    mask: Image.Image | None = None  # mode L, stretched over `box`; None for all of it
    context: Box | None = None  # what its crop must show. Regions with the same one share their repaints
    marked: bool = False  # the user says that it is broken, so it must change

    def __post_init__(self) -> None:
        if len(self.box) != 4 or not 0 < area(self.box) < np.inf:
            raise InputError(f"a region's box needs x1 < x2 and y1 < y2, not {self.box}", field="regions")

    @classmethod
    def of_mask(cls, mask: Image.Image) -> Self:
        """The marked region that a mask of the whole picture shows in white."""
        if (box := mask.getbbox()) is None:
            raise InputError("the mask is empty: what is broken should be white", field="mask")
        return cls("marked region", box, mask.crop(box), marked=True)

    def drawn(self, size: Size) -> Image.Image:
        """As a mask of mode L, of a whole picture of `size`."""
        left, top, right, bottom = map(round, self.box)
        whole, extent = Image.new("L", size), (max(1, right - left), max(1, bottom - top))
        own = (self.mask or Image.new("L", (1, 1), 255)).convert("L")
        whole.paste(own.resize(extent, Image.Resampling.NEAREST), (left, top))
        return whole

    def scaled(self, old: Size, new: Size) -> "Region":
        """Where it is once its picture has been resized."""
        x, y = np.divide(new, old).tolist()

        def scale(box: Box) -> Box:
            return box[0] * x, box[1] * y, box[2] * x, box[3] * y

        context = None if self.context is None else scale(self.context)
        return Region(self.name, scale(self.box), self.mask, context, self.marked)


Regions = Sequence[Region] | Callable[[Image.Image], Sequence[Region]]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One repaint of a region."""

    seed: int
    strength: float
    patch: Patch | None  # None if the painter or the safety checker withheld it
    gain: float | None  # None if it was not judged
    verdict: str  # "chosen", or why it lost


@dataclass(frozen=True, eq=False)
class Attempt:
    """A region and its candidates, in the photo's pixels."""

    region: Region
    box: PixelBox  # the crop that the painter saw
    candidates: tuple[Candidate, ...] = ()
    chosen: int | None = None

    def to_json(self, score: float) -> dict[str, Any]:
        """`score` is that of the picture before the repair."""
        candidates = [
            {"seed": each.seed, "strength": each.strength, "verdict": each.verdict}
            | {"score": None if each.gain is None else score + each.gain}
            for each in self.candidates
        ]
        parts = [] if self.region.marked and self.region.name == "marked region" else [self.region.name]
        return {"parts": parts, "box": self.region.box, "crop": self.box, "candidates": candidates}


@dataclass(frozen=True, eq=False)
class Repair:
    """Every candidate was painted from `source`, so any choice of them can be laid over it."""

    source: Composite
    attempts: tuple[Attempt, ...] = ()
    skipped: tuple[str, ...] = ()  # the regions beyond `MAX_REPAINTS`
    unjudged: str | None = None  # why the critic could tell nothing

    @property
    def picture(self) -> Composite:
        """`image`, before it is put together."""
        chosen = (each.candidates[each.chosen].patch for each in self.attempts if each.chosen is not None)
        return replace(self.source, patches=(*self.source.patches, *filter(None, chosen)))

    @cached_property
    def image(self) -> Image.Image:
        return self.picture.render()

    @property
    def mask(self) -> Image.Image:
        """Mode L: white at the pixels that changed."""
        difference = ImageChops.difference(self.image.convert("RGB"), self.source.render().convert("RGB"))
        return reduce(ImageChops.lighter, difference.split()).point(lambda level: 255 * (level > 0))

    @property
    def outcome(self) -> Outcome:
        if any(each.chosen is not None for each in self.attempts):
            return "repaired"
        return "could not be judged" if self.unjudged else "left alone"

    @property
    def summary(self) -> str:
        regions = [each.region for each in self.attempts if each.chosen is not None]
        if not regions:
            return f"could not be judged: {self.unjudged}" if self.unjudged else "unchanged"
        names = (each.name if "'s " in each.name else f"the {each.name}" for each in regions)
        return ("repainted " if regions[0].marked else "repaired ") + "; ".join(dict.fromkeys(names))

    def choose(self, attempt: int, candidate: int | None) -> Self:
        """With that candidate in that attempt's region, or with None the original."""
        attempts = list(self.attempts)
        if candidate is not None and attempts[attempt].candidates[candidate].patch is None:
            raise InputError("the painter or the safety checker withheld that candidate")
        attempts[attempt] = replace(attempts[attempt], chosen=candidate)
        return replace(self, attempts=tuple(attempts))
