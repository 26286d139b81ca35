"""A photo with the places to repaint and to put the object, checked before any model loads."""

from dataclasses import dataclass
from typing import Self

from PIL import Image, ImageChops

from hoifast.errors import InputError, Option
from hoifast.imaging.masks import draw_boxes, read_mask
from hoifast.imaging.reading import ImageSource, photo_notes, read_photo
from hoifast.request import InpaintRequest

BASELINE = "This is the paper's baseline: the base inpainting model, without ControlNet."
NO_OBJECT = "No object was named, so the ControlNet was not used."


@dataclass(frozen=True, eq=False)
class Edit:
    """Its masks are of mode L and of the photo's size."""

    request: InpaintRequest  # with the placement filled in
    photo: Image.Image  # RGB or RGBA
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
            raise InputError(
                "say what to repaint with either ", Option("mask"), " or ", Option("boxes"), field="mask"
            )
        photo = read_photo(image)
        if mask is None:
            hole = draw_boxes(request.boxes, photo.size)
        else:  # to invert a transparent layer is to say that its strokes are meant
            hole = read_mask(mask, photo, area=request.mask_area, strict=not request.invert_mask)
        if request.invert_mask:
            hole = ImageChops.invert(hole)
        if not hole.getbbox():
            raise InputError(
                "the mask is empty: what is to be repainted should be white, or transparent", field="mask"
            )

        place, name = None, "object_mask" if request.object_box is None else "object_box"
        if request.object_box is not None:
            place = draw_boxes([request.object_box], photo.size, name)
        elif object_mask is not None:
            place = read_mask(object_mask, photo, name=name, area=request.mask_area)
        if place is not None and not ImageChops.darker(place, hole).getbbox():
            raise InputError(Option(name), " has no pixel among those to repaint: put it inside them")
        request = request.repeating(request.repeats.origin, [*request.repeats.notes, *photo_notes(photo)])
        return cls(request, photo, hole, place, note)


def _placed(
    request: InpaintRequest, has_object_mask: bool, has_adapter: bool
) -> tuple[InpaintRequest, str | None]:
    places = {
        "object_mask": has_object_mask,
        "object_box": request.object_box,
        "placement": request.placement,
    }
    given = [Option(name) for name, value in places.items() if value]
    if len(given) > 1:
        raise InputError(given[0], " and ", given[1], " each place the object: give one of them")
    if request.control_scale != InpaintRequest.model_fields["control_scale"].default:
        given.append(Option("control_scale"))
    if not has_adapter or request.object is None:
        if given and has_adapter:
            raise InputError(given[0], " needs ", Option("object"), ", the name of what to put there")
        if given:
            raise InputError(
                given[0], " needs a ControlNet: make one with `hoifast train`, and give ", Option("adapter")
            )
        return request, NO_OBJECT if has_adapter else BASELINE
    if not any(places.values()):
        request = request.replace(placement="token")
    if request.placement == "token":
        request.object_span()
    return request, None
