"""A request's photo and masks, and what an edit repaints when no mask says so."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, BinaryIO, Literal

from PIL import Image

from hoifast.boxes import union
from hoifast.imaging import png
from hoifast.imaging.reading import read_photo
from hoifast.request import InpaintRequest

if TYPE_CHECKING:
    from hoifast.perception.scene import Scene

Region = Literal["mask", "boxes", "transparency", "subject", "image"]
SUBJECT_MARGIN = 0.05  # of the photo's shorter side. The edit fades out inside its box.
PREVIEW_SIDE = 1536
REGION_NAMES = {
    "mask": "the masked area",
    "boxes": "the boxes",
    "transparency": "the transparent part",
    "image": "the whole picture, because no person was found",
}


@dataclass(frozen=True)
class Uploads:
    photo: Image.Image
    masks: dict[str, Image.Image] = field(default_factory=dict)  # by the name of their option
    region: Region | None = None  # what an edit repaints; None until that is known
    subject: str = ""  # its name, if it was detected

    @property
    def region_name(self) -> str:
        return self.subject or REGION_NAMES[str(self.region)]

    def around_subject(self, scene: Scene, request: InpaintRequest) -> tuple[Uploads, InpaintRequest]:
        """Repaints the clearest person and their object, or the whole photo if there is no one."""
        if not scene.people:
            return replace(self, region="image"), request.replace(box=(0, 0, *self.photo.size))
        found = scene.people[0], *scene.objects
        x1, y1, x2, y2 = union(*(each.box for each in found), *filter(None, [request.object_box]))
        margin = SUBJECT_MARGIN * min(self.photo.size)
        subject = " and ".join(dict.fromkeys(f"the {each.label}" for each in found))
        box = x1 - margin, y1 - margin, x2 + margin, y2 + margin
        return replace(self, region="subject", subject=subject), request.replace(box=box)


def preview(file: BinaryIO, max_pixels: int) -> bytes:
    """A small PNG of a photo as the server reads it, for the page to paint on."""
    photo = read_photo(file, max_pixels=max_pixels)
    photo.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    return png.encode(photo)
