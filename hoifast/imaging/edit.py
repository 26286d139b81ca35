"""A photo with the places to repaint and to put the object, checked before any model loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from PIL import Image, ImageChops

from hoifast.boxes import Box
from hoifast.errors import InputError
from hoifast.imaging.reading import ImageSource, read_image, read_mask
from hoifast.request import InpaintRequest

BASELINE = "This is the paper's baseline: the base inpainting model, without ControlNet."
NO_OBJECT = "No object was named, so the ControlNet was not used."


@dataclass(frozen=True, eq=False)
class Edit:
    """Its masks are of mode L and of the photo's size."""

    request: InpaintRequest  # with the placement filled in
    photo: Image.Image
    hole: Image.Image
    object_mask: Image.Image | None
    note: str | None  # why the ControlNet has no part in it, if it has none

    @classmethod
    def of(
        cls,
        image: ImageSource,
        request: InpaintRequest,
        mask: ImageSource | None,
        object_mask: ImageSource | None,
        *,
        has_adapter: bool,
    ) -> Self:
        request, note = _placed(request, object_mask is not None, has_adapter)
        if (mask is None) == (not request.boxes):
            raise InputError("say what to repaint with either --mask or --box")
        photo = read_image(image)
        hole = (
            _drawn(request.boxes, photo.size) if mask is None else read_fitted_mask(mask, photo.size, "mask")
        )
        if request.invert_mask:
            hole = ImageChops.invert(hole)
        if not hole.getbbox():
            raise InputError("the mask is empty: what is to be repainted should be white, or transparent")

        place = None
        if request.object_box is not None:
            place = _drawn([request.object_box], photo.size)
        elif object_mask is not None:
            place = read_fitted_mask(object_mask, photo.size, "object mask")
        if place is not None and not ImageChops.darker(place, hole).getbbox():
            raise InputError(
                "the object's box or mask has no pixel among those to repaint: put it inside them"
            )
        return cls(request, photo, hole, place, note)


def _placed(
    request: InpaintRequest, has_object_mask: bool, has_adapter: bool
) -> tuple[InpaintRequest, str | None]:
    places = {
        "--object-mask": has_object_mask,
        "--object-box": request.object_box,
        "--placement": request.placement,
    }
    given = [name for name, value in places.items() if value]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each place the object: give one of them")
    if request.control_scale != InpaintRequest.model_fields["control_scale"].default:
        given.append("--control-scale")
    if not has_adapter or request.object is None:
        if given:
            raise InputError(
                f"{given[0]} needs --object, the name of what to put there"
                if has_adapter
                else f"{given[0]} needs a ControlNet: give --adapter DIR, which `hoifast train` makes"
            )
        return request, NO_OBJECT if has_adapter else BASELINE
    if not any(places.values()):
        request = request.replace(placement="token")
    if request.placement == "token":
        request.object_span()
    return request, None


def _drawn(boxes: Sequence[Box], size: tuple[int, int]) -> Image.Image:
    """A box may reach over the edge. A pixel that it covers in part is inside."""
    mask = Image.new("L", size)
    for box in boxes:
        left, top = (max(0, math.floor(value)) for value in box[:2])
        right, bottom = (min(side, math.ceil(value)) for side, value in zip(size, box[2:], strict=True))
        if left >= right or top >= bottom:
            corners = ",".join(f"{value:g}" for value in box)
            raise InputError(f"the box {corners} is outside the {size[0]}x{size[1]} image: correct it")
        mask.paste(255, (left, top, right, bottom))
    return mask


def read_fitted_mask(source: ImageSource, size: tuple[int, int], role: str) -> Image.Image:
    mask, (width, height) = read_mask(source), size
    # The smaller of the two was rounded to whole pixels.
    if abs(mask.width * height - mask.height * width) > max(*size, *mask.size):
        raise InputError(
            f"the {role} is {mask.width}x{mask.height} and the image {width}x{height}: give them one shape"
        )
    return mask if mask.size == size else mask.resize(size, Image.Resampling.NEAREST)
