"""The crop that a painter sees of some regions, and the patches that lead back into the photo."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageChops

from hoifast.boxes import union
from hoifast.errors import InputError
from hoifast.imaging.composite import Composite, Patch, Size
from hoifast.imaging.crop import Crop, with_tone_of
from hoifast.repairing.records import Region

MAX_ENLARGEMENT = 8
REGION_MARGIN, CONTEXT_MARGIN = 0.4, 0.08  # around what a crop must show, as a share of its extent
VAE_ERROR = 12, 36  # in 8-bit levels: the ends of a soft threshold that ignores the reconstruction error


class SharedCrop(Crop):
    def __init__(self, photo: Composite, regions: Sequence[Region], sizes: Sequence[Size]) -> None:
        context = regions[0].context
        subject = union(*(each.box for each in regions), context or regions[0].box)
        margin = CONTEXT_MARGIN if context else REGION_MARGIN
        super().__init__(photo, subject, sizes, margin=margin, enlarge=MAX_ENLARGEMENT)
        self.picture, self._masks, self._seams = self.extract(photo), {}, {}
        for region in regions:
            if not (drawn := region.drawn(photo.size)).getbbox():
                raise InputError(f"the region {region.name!r} has no pixel in the picture", field="regions")
            self._masks[region] = mask = self.extract_mask(drawn)
            self._seams[region] = self.seam(drawn) if region.marked else self.feathered(mask)

    def mask_of(self, regions: Iterable[Region]) -> Image.Image:
        return Image.fromarray(np.any([self._masks[each] for each in regions], axis=0)).convert("L")

    def fitted(
        self, painted: Sequence[Image.Image | None], mask: Image.Image, count: int
    ) -> list[Image.Image | None]:
        """A painter's `count` pictures, in the crop's mode, size and tone."""
        if (
            not isinstance(painted, Sequence)
            or [isinstance(each, Image.Image | None) for each in painted] != [True] * count
        ):
            raise InputError(f"the painter should return a list of {count} PIL images, one for each seed")
        sized = (each and each.convert("RGB").resize(self.size, Image.Resampling.LANCZOS) for each in painted)
        return [each and with_tone_of(self.picture, each, np.asarray(mask) > 0) for each in sized]

    def patch(self, region: Region, painted: Image.Image) -> Patch:
        """All of a marked region. In any other, the photo stays where the painter only redrew it."""
        change = cv2.absdiff(np.asarray(painted), np.asarray(self.picture)).max(-1).astype(np.float32)
        seam, (low, high) = self._seams[region], VAE_ERROR
        if region.marked and change[self._masks[region]].any():
            return Patch(self.box, painted, seam).trimmed()
        meant = np.clip((cv2.GaussianBlur(change, (0, 0), 1.5) - low) / (high - low), 0, 1)
        meant = cv2.GaussianBlur(cv2.dilate(meant, np.ones((3, 3))), (0, 0), 0.8)
        opacity = Image.fromarray((255 * meant).round().astype(np.uint8)).resize(seam.size)
        return Patch(self.box, painted, ImageChops.multiply(opacity, seam)).trimmed()
