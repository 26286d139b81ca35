"""A request's photo and masks, and what an edit repaints when no mask says so."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, BinaryIO, Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from hoifast.imaging import png
from hoifast.imaging.masks import draw_boxes
from hoifast.imaging.reading import read_photo
from hoifast.request import InpaintRequest

if TYPE_CHECKING:
    from hoifast.perception.scene import Scene

Region = Literal["mask", "boxes", "transparency", "subject", "image"]
SUBJECT_MARGIN = 0.35  # room for another pose or object, as a share of the root of the subject's area
GENTLE_STRENGTH = 0.4  # for a whole picture, which should keep its layout and its people
NEW_OBJECT_STRENGTH = 0.75  # for a whole picture that has no people, and is to get an object
PREVIEW_SIDE = 1536
REGION_NAMES = {
    "mask": "the masked area",
    "boxes": "the boxes",
    "transparency": "the transparent part",
    "image": "the whole picture",
}


@dataclass(frozen=True)
class Uploads:
    photo: Image.Image
    mask: Image.Image | None = None
    object_mask: Image.Image | None = None
    region: Region | None = None  # what an edit repaints; None until that is known
    subject: str = ""  # its name, if it was detected

    @property
    def region_name(self) -> str:
        return self.subject or REGION_NAMES[str(self.region)]

    def whole(self, request: InpaintRequest, strength: float) -> tuple[Uploads, InpaintRequest]:
        """Repaints all of the photo, at `strength` unless the request has its own."""
        request = request.with_defaults(strength=strength).replace(box=(0, 0, *self.photo.size))
        return replace(self, region="image"), request

    def around_subject(self, scene: Scene, request: InpaintRequest) -> tuple[Uploads, InpaintRequest]:
        """Repaints the clearest person and their object, or the whole photo if there is no one."""
        if not scene.people:
            return self.whole(request, NEW_OBJECT_STRENGTH)
        found = scene.people[0], *scene.objects
        mask = _with_margin(np.logical_or.reduce([each.mask for each in found]))
        if request.object_box:
            mask = ImageChops.lighter(mask, draw_boxes([request.object_box], mask.size, "object_box"))
        mask = ImageChops.lighter(mask, self.object_mask or mask)
        subject = " and ".join(dict.fromkeys(f"the {each.label}" for each in found))
        return replace(self, mask=mask, region="subject", subject=subject), request


def _with_margin(outline: NDArray[np.bool_]) -> Image.Image:
    """A box would often leave too little of the background for the model to continue it."""
    distances = cv2.distanceTransform((~outline).view(np.uint8), cv2.DIST_L2, 5)
    return Image.fromarray(distances <= SUBJECT_MARGIN * math.sqrt(outline.sum())).convert("L")


def preview(file: BinaryIO, max_pixels: int) -> bytes:
    """A small PNG of a photo as the server reads it, for the page to paint on."""
    photo = read_photo(file, max_pixels=max_pixels)
    photo.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    return png.encode(photo)
