"""The pixels of one attempt at resampling: the crop that the model sees, and the way back into the photo."""

import math
from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import Box, area, overlap, union
from hoifast.imaging.composite import Composite
from hoifast.imaging.crop import Crop, Size
from hoifast.methods.region import Region, depth_in, face_of, trunk_of
from hoifast.perception.findings import bone_length
from hoifast.perception.scene import Scene

MAX_ENLARGEMENT = 8
REGION_MARGIN, PERSON_MARGIN = 0.4, 0.08  # around what a crop must show, as a share of its extent
FEATHER = 0.1  # as a share of a capsule's radius
ROUNDING = 12, 36  # in 8-bit levels: a change under the first is the VAE's, and over the second is meant
SAME_COLOUR = 40  # 8-bit levels
KEPT = 0.4  # the share of the pixels in a garment's colour that must remain
FIGURE_AREA = 40  # of a picture that one person fills, in square bones


class RegionCrop:
    """`target` is a weak region, or the user's mask of the photo's size."""

    def __init__(
        self,
        photo: Image.Image | Composite,
        scene: Scene,
        target: Region | Image.Image,
        sizes: Sequence[Size],
        *,
        whole_person: bool,
        faces: bool,
    ) -> None:
        self.region = target if isinstance(target, Region) else None
        box = target.box if isinstance(target, Region) else target.getbbox()
        assert box is not None
        subject, margin = (
            (_person_around(box, scene), PERSON_MARGIN) if whole_person else (box, REGION_MARGIN)
        )
        self.crop = crop = Crop(photo, subject, sizes, margin=margin, enlarge=MAX_ENLARGEMENT)
        self.before, self.spares_faces = crop.extract(photo), self.region is not None and not faces
        if isinstance(target, Region):
            spared = [] if faces else [face_of(person) for person in scene.people]
            depth = np.minimum(depth_in(target.capsules, crop), -depth_in(spared, crop))
            self._opacity, self.mask = np.clip(depth / FEATHER, 0, 1), depth > 0
        else:
            self._seam, self.mask = crop.seam(target), crop.extract_mask(target)

    def pasted(self, painted: Image.Image) -> Composite:
        """The photo with `painted` in it. Where the model only redrew what was there, the photo stays."""
        if self.region is None:
            return self.crop.paste(painted, self._seam)
        low, high = ROUNDING
        meant = np.clip(
            (cv2.GaussianBlur(self._difference(painted).max(-1), (0, 0), 1.5) - low) / (high - low), 0, 1
        )
        meant = cv2.GaussianBlur(cv2.dilate(meant, np.ones((3, 3))), (0, 0), 0.8)
        return self.crop.blend(painted, self._opacity * meant)

    def change(self, after: Image.Image) -> float:
        """In 8-bit levels, on average over a picture that the person fills, however large the crop is."""
        share = area(self.crop.box) / FIGURE_AREA / bone_length(self.region.person) ** 2 if self.region else 1
        return float(self._difference(after).mean()) * share

    def is_recoloured(self, after: Image.Image) -> bool:
        """Whether the trunk's colour has gone. An arm that moves in front of it leaves some around itself."""
        depth = self._trunk_depth
        if not (trunk := depth > 0).any():
            return False
        was, now = (np.asarray(each, np.float32) for each in (self.before, after))
        colour = np.median(was[trunk], axis=0)
        had, left = ((np.abs(each[depth > -1] - colour).max(-1) <= SAME_COLOUR).sum() for each in (was, now))
        return np.abs(np.median(now[trunk], axis=0) - colour).max() > SAME_COLOUR and left < had * KEPT

    @cached_property
    def _trunk_depth(self) -> NDArray[np.floating]:
        return depth_in([trunk_of(self.region.person)] if self.region else [], self.crop)

    def _difference(self, image: Image.Image) -> NDArray[np.float32]:
        return np.abs(np.asarray(image, np.float32) - np.asarray(self.before))


def _person_around(box: Box, scene: Scene) -> Box:
    """The person whom `box` overlaps most, with the object. With nobody there, the whole picture."""
    person = max(scene.people, key=lambda each: overlap(each.box, box), default=None)
    if person is None or not overlap(person.box, box):
        return 0, 0, math.inf, math.inf
    return union(box, person.box, *(each.box for each in scene.objects if overlap(each.box, person.box)))
