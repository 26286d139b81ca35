"""A photo with repainted patches. A large one is put together only where it is looked at."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image, ImageChops

from hoifast.imaging.reading import flatten, without_unused_alpha

Size = tuple[int, int]
PixelBox = tuple[int, int, int, int]
PREVIEW_PIXELS = 2**21  # twice what Mask R-CNN looks at, which leaves the pose model detail to crop from
CACHED_VIEWS = 4


@dataclass(frozen=True, eq=False)
class Patch:
    """`picture` and `opacity` are each stretched over `box`, whatever their sizes."""

    box: PixelBox
    picture: Image.Image
    opacity: Image.Image
    fills_holes: bool = False  # it makes the photo opaque wherever it shows; otherwise transparency is kept

    def trimmed(self) -> Patch:
        """Only the part that shows, with no more pixels than the photo has there."""
        place = np.array(self.box)
        extent = place[2:] - place[:2]
        shown = np.reshape(self.opacity.getbbox() or (0, 0, 1, 1), (2, 2)) * extent / self.opacity.size
        corners = place[:2] + np.array([np.floor(shown[0]), np.ceil(shown[1])], int)
        left, top, right, bottom = corners.ravel().tolist()
        box = left, top, right, bottom

        def part(layer: Image.Image, resampling: Image.Resampling) -> Image.Image:
            size = np.ceil((corners[1] - corners[0]) * np.minimum(layer.size / extent, 1)).astype(int)
            return _part(layer, place, box, resampling, tuple(size.tolist()))

        picture = part(self.picture, Image.Resampling.LANCZOS)
        return Patch(box, picture, part(self.opacity, Image.Resampling.BILINEAR), self.fills_holes)


@dataclass(frozen=True, eq=False)
class Composite:
    photo: Image.Image  # RGB or RGBA
    patches: tuple[Patch, ...] = ()
    preview_pixels: float = PREVIEW_PIXELS
    _views: dict[tuple[PixelBox, Size], Image.Image] = field(default_factory=dict)  # of the photo alone

    @classmethod
    def of(cls, picture: Image.Image | Composite) -> Composite:
        """A plain image, such as a draft, is never reduced."""
        return picture if isinstance(picture, Composite) else cls(picture, preview_pixels=math.inf)

    @property
    def size(self) -> Size:
        return self.photo.size

    @property
    def is_large(self) -> bool:
        return math.prod(self.size) > self.preview_pixels

    @property
    def preview_size(self) -> Size:
        scale = math.sqrt(min(1, self.preview_pixels / math.prod(self.size)))
        return max(1, int(self.size[0] * scale)), max(1, int(self.size[1] * scale))

    def with_patch(self, patch: Patch) -> Composite:
        patched = replace(self, patches=(*self.patches, patch))
        return patched if self.is_large else Composite(patched.render(), (), self.preview_pixels)

    def is_changed_by(self, patch: Patch) -> bool:
        before = self.view(patch.box, patch.picture.size)
        after = replace(self, patches=(*self.patches, patch)).view(patch.box, patch.picture.size)
        return before.tobytes() != after.tobytes()

    def render(self) -> Image.Image:
        """At the photo's size, with its transparency, profile and recipe."""
        if not self.patches:
            return self.photo
        return without_unused_alpha(self._patched(self.photo, (0, 0, *self.size)))

    def preview(self) -> Image.Image:
        """All of it in RGB, reduced if it is large."""
        return self.view((0, 0, *self.size), self.preview_size) if self.is_large else flatten(self.render())

    def view(self, box: PixelBox, size: Size) -> Image.Image:
        """`box` in RGB, resized to `size`."""
        if not self.is_large:
            return flatten(_resized(self.render(), box, size))
        # The candidates for a region share their views, and each reads the whole photo at worst.
        base = self._views.pop((box, size), None) or _resized(self.photo, box, size)
        self._views[box, size] = base
        if len(self._views) > CACHED_VIEWS:
            del self._views[next(iter(self._views))]
        return flatten(self._patched(base, box))

    def _patched(self, base: Image.Image, box: PixelBox) -> Image.Image:
        """A copy of `base`, which shows `box` of the photo, with the patches."""
        image = base.copy()
        scale = np.tile(np.divide(base.size, np.subtract(box[2:], box[:2])), 2)
        for patch in self.patches:
            _paste(image, patch, (patch.box - np.tile(box[:2], 2)) * scale)
        return image


def _resized(photo: Image.Image, box: PixelBox, size: Size) -> Image.Image:
    if photo.mode == "RGBA" and box != (0, 0, *photo.size):  # Pillow would premultiply all of it
        return photo.crop(box).resize(size, Image.Resampling.LANCZOS)
    return photo.resize(size, Image.Resampling.LANCZOS, box)


def _paste(image: Image.Image, patch: Patch, place: np.ndarray) -> None:
    """Lays `patch` over the box `place` of `image`, in strips, so that no enlarged copy of it is held."""
    inner = place.round(6).clip(0, np.tile(image.size, 2))
    (left, top), (right, bottom) = map(math.ceil, inner[:2]), map(math.floor, inner[2:])
    if left >= right:
        return
    rows = max(1, PREVIEW_PIXELS // (right - left))
    for first in range(top, bottom, rows):
        strip = left, first, right, min(first + rows, bottom)
        picture = _part(patch.picture, place, strip, Image.Resampling.LANCZOS)
        opacity = _part(patch.opacity, place, strip, Image.Resampling.BILINEAR)
        if image.mode == "RGBA":
            alpha = image.crop(strip).getchannel("A")
            if patch.fills_holes:  # the patch stands in for all that is transparent, so no seam fades into it
                inside = opacity.point(lambda level: 255 * (level > 0))
                opacity = ImageChops.darker(ImageChops.screen(opacity, ImageChops.invert(alpha)), inside)
                alpha = ImageChops.lighter(alpha, inside)
            else:
                opacity = ImageChops.multiply(opacity, alpha)
            picture = Image.composite(picture, image.crop(strip).convert("RGB"), opacity)
            picture.putalpha(alpha)
            image.paste(picture, strip)
        else:
            image.paste(picture, strip, opacity)


def _part(
    layer: Image.Image,
    place: np.ndarray,
    strip: PixelBox,
    resampling: Image.Resampling,
    size: Size | None = None,
) -> Image.Image:
    """What `strip` shows of `layer`, when that is stretched over `place`."""
    limit = np.tile(layer.size, 2)
    box = ((strip - np.tile(place[:2], 2)) * limit / np.tile(place[2:] - place[:2], 2)).clip(0, limit)
    return layer.resize(size or (strip[2] - strip[0], strip[3] - strip[1]), resampling, tuple(box.tolist()))
