"""A picture's candidates as JSON. With the result's PNG it gives any choice of them, and needs no model."""

from __future__ import annotations

import base64
import io
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Self, TypeVar

from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from hoifast.boxes import Box, area, union
from hoifast.errors import InputError, check_version
from hoifast.imaging import png
from hoifast.imaging.composite import Composite, Patch
from hoifast.imaging.reading import MAX_PIXELS, decode
from hoifast.repairing.records import Attempt, Region, Repair
from hoifast.result import Result

PREVIEW_SIDE, VIEW_SIDE = 1280, 512
LOSSLESS_PIXELS = 256**2  # a smaller picture is shown so enlarged that JPEG's errors would be seen
VIEW_MARGIN = 0.1  # around a region, as a share of its longer side
M = TypeVar("M", bound=BaseModel)
Pixel = Annotated[int, Field(ge=0, le=MAX_PIXELS)]
Place = Annotated[tuple[Pixel, Pixel, Pixel, Pixel], Field(description="X1,Y1,X2,Y2 in the photo.")]


class Cutout(BaseModel):
    """A part of the photo as it was before the repair."""

    box: Place
    picture: str = Field(description="A data: URL.")


class CandidatePatch(BaseModel):
    """One repaint of a region."""

    box: Place
    picture: str = Field(description="A PNG that is stretched over `box`, as a data: URL.")
    opacity: str = Field(description="Another, whose alpha says how much of `picture` shows.")
    seed: int = Field(description="Its own seed.")
    verdict: str = Field(description="`chosen`, or why it lost.")

    def patch(self) -> Patch:
        opacity = _decoded(self.opacity, "LA", self.box).getchannel("A")
        return Patch(self.box, _decoded(self.picture, "RGB", self.box), opacity)


class RegionCandidates(BaseModel):
    """A region and its repaints. Flagged ones are left out."""

    name: str = Field(description="Such as `left arm`.")
    box: Box = Field(description="X1,Y1,X2,Y2 in the photo.")
    mask: str | None = Field(description="A PNG that is stretched over `box`, or null for all of it.")
    context: Box | None = Field(description="What the painter was shown around it.")
    view: Cutout = Field(description="The region and its surroundings, for showing.")
    candidates: list[CandidatePatch] = Field(description="They count from 1, and 0 is the original.")
    chosen: int = Field(ge=0, description="The repair's own choice.")

    @classmethod
    def of(cls, source: Composite, attempt: Attempt) -> Self:
        region, kept = attempt.region, [each for each in attempt.candidates if each.patch]
        candidates = [
            CandidatePatch(
                box=patch.box,
                picture=_url(patch.picture),
                opacity=_url(Image.merge("LA", [Image.new("L", patch.opacity.size), patch.opacity])),
                seed=each.seed,
                verdict=each.verdict,
            )
            for each in kept
            if (patch := each.patch)
        ]
        return cls(
            name=region.name,
            box=region.box,
            mask=_url(region.mask) if region.mask else None,
            context=region.context,
            view=_view(source, union(region.box, *(each.box for each in candidates)), VIEW_SIDE),
            candidates=candidates,
            chosen=0 if attempt.chosen is None else kept.index(attempt.candidates[attempt.chosen]) + 1,
        )

    def marked(self) -> Region:
        return Region(
            self.name, self.box, _decoded(self.mask, "L") if self.mask else None, self.context, True
        )


class Candidates(BaseModel):
    """Every region that was repainted, whether or not a repaint won."""

    version: int = Field(default=1, description="Of this format.")
    preview: Cutout = Field(description="All of the photo, reduced for showing.")
    regions: list[RegionCandidates] = Field(description="Later ones lie over earlier ones.")
    covered: list[Cutout] = Field(description="Lossless copies of what a chosen candidate hides.")

    @classmethod
    def of(cls, repair: Repair) -> Self:
        source = repair.source
        regions = [RegionCandidates.of(source, attempt) for attempt in repair.attempts]
        made = cls(preview=_view(source, (0, 0, *source.size), PREVIEW_SIDE), regions=regions, covered=[])
        made.cover(source.render(), ())
        return made

    @classmethod
    def of_result(cls, result: Result) -> Self | None:
        """None if there is nothing to choose from, and the result is small enough to be its own preview."""
        repair = None if result.flagged else result.repair
        return cls.of(repair) if repair and (repair.attempts or repair.source.is_large) else None

    def completed(self, choices: Sequence[int]) -> list[int]:
        """One for each region. Where `choices` has ended, the repair's own stands."""
        complete = [*choices, *(region.chosen for region in self.regions[len(choices) :])]
        counts = [len(region.candidates) for region in self.regions]
        if len(complete) > len(counts) or not all(0 <= k <= n for k, n in zip(complete, counts, strict=True)):
            raise InputError(f"the choices should go from 0 to each region's candidates, {counts}")
        return complete

    def chosen(self, choices: Sequence[int]) -> list[CandidatePatch]:
        pairs = zip(self.regions, self.completed(choices), strict=True)
        return [region.candidates[number - 1] for region, number in pairs if number]

    def cover(self, source: Image.Image, choices: Sequence[int]) -> bool:
        """Keeps what `choices` would hide of `source`, and says whether any of that was not kept yet."""
        boxes = {each.box for each in self.chosen(choices)} - {each.box for each in self.covered}
        self.covered += [Cutout(box=box, picture=_url(source.crop(box))) for box in sorted(boxes)]
        return bool(boxes)

    def source(self, result: Image.Image) -> Image.Image:
        """`result` without its repair."""
        if self.preview.box != (0, 0, *result.size):
            raise InputError("the picture has another size than the one that its candidates were made for")
        source = result.copy()
        for each in self.covered:
            source.paste(_decoded(each.picture, source.mode, each.box), each.box[:2])
        return source

    def rendered(self, source: Image.Image, choices: Sequence[int]) -> Image.Image:
        return Composite(source, tuple(each.patch() for each in self.chosen(choices))).render()

    def encoded(self, source: Image.Image, choices: Sequence[int]) -> bytes:
        """The result's PNG with `choices`. With the repair's own, it is the file that the repair wrote."""
        complete = self.completed(choices)
        stored = () if complete == self.completed(()) else tuple(complete)
        return png.revised(self.rendered(source, choices), choices=stored)


def parse(kind: type[M], text: bytes, name: str) -> M:
    with suppress(json.JSONDecodeError, UnicodeError, RecursionError, AttributeError, ValidationError):
        check_version((stored := json.loads(text)).get("version"), kind.model_fields["version"].default, name)
        return kind.model_validate(stored)
    raise InputError(f"{name} is damaged: restore it, or do without it")


def _view(source: Composite, box: Box, longest: int) -> Cutout:
    """The square around `box`, as far as the photo has it."""
    reach = max(box[2] - box[0], box[3] - box[1]) * (0.5 + VIEW_MARGIN)
    (width, height), x, y = source.size, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    across, down = (min(side, math.ceil(2 * reach)) for side in (width, height))
    left, top = int(min(max(0, x - reach), width - across)), int(min(max(0, y - reach), height - down))
    scale, place = min(1, longest / max(across, down)), (left, top, left + across, top + down)
    picture = source.view(place, (max(1, round(across * scale)), max(1, round(down * scale))))
    kind = "png" if picture.width * picture.height <= LOSSLESS_PIXELS else "jpeg"
    return Cutout(box=place, picture=_url(picture, kind, quality=92, subsampling=0))


def _url(image: Image.Image, kind: str = "png", **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, icc_profile=None, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _decoded(url: str, mode: str, box: Box | None = None) -> Image.Image:
    """A patch has no more pixels than its box."""
    try:
        content = base64.b64decode(url.partition(",")[2])
    except ValueError:
        content = b""
    return decode(content, "a patch", max_pixels=int(area(box)) if box else MAX_PIXELS).convert(mode)
