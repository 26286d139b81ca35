"""What a candidate may not do, however much a pose model likes it."""

import math
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import Box, area, overlap
from hoifast.perception.contacts import outer_contours
from hoifast.perception.findings import bone_length, counterpart, is_clear, same_person
from hoifast.perception.instances import Instance
from hoifast.perception.scene import Scene
from hoifast.repairing.limbs import draw, trunk_of
from hoifast.repairing.records import Region

MAX_OVERPAINT_AREA = 0.1  # in limb lengths squared
TOUCH = 0.4  # a joint within this many bones of an object's contour touches it
SAME_COLOUR = 40  # in 8-bit levels
MIN_COLOUR_KEPT = 0.4  # the share of the pixels in a garment's colour that must remain


def what_is_lost(region: Region, before: Scene, after: Scene) -> str | None:
    """Of the people and things that reach into `region`. What a user has marked whole may go."""
    if sum(map(is_clear, after.people)) > len(before.people):
        return "adds a person"
    for thing in before.instances:
        inside, is_person = overlap(thing.box, region.box) / max(area(thing.box), 1), thing in before.people
        if not inside or (region.marked and inside > 0.8) or (is_person and not is_clear(thing)):
            continue
        match = counterpart(thing, (each for each in after.instances if each.label == thing.label))
        if match is None:
            return f"loses {'a' if is_person else 'the'} {thing.label}"
        if not is_person and _gap(before, thing) <= TOUCH < _gap(after, match) / 1.5:
            return "loses the contact"
    return None


def _gap(scene: Scene, thing: Instance) -> float:
    """From the nearest joint to the thing's outline, in limb lengths. It is negative on the thing."""
    outlines = [each.astype(np.float32) for each in outer_contours(thing.mask)]
    gaps = (
        -cv2.pointPolygonTest(outline, (x, y), True) / bone_length(person)
        for person, outline in product(scene.people, outlines)
        for x, y, confidence in np.asarray(person.joints).tolist()
        if confidence > 0
    )
    return min(gaps, default=math.inf)


def is_recoloured(person: Instance, before: Image.Image, after: Image.Image) -> bool:
    """Whether the trunk's colour has gone. An arm that moves in front of it leaves some around itself."""
    trunk, around = (draw([trunk_of(person, scale)], [], before.size) for scale in (1, 2))
    if trunk is None or around is None:
        return False

    def pixels(picture: Image.Image, box: Box, mask: Image.Image) -> NDArray[np.int16]:
        return np.asarray(picture.crop(box), np.int16)[np.asarray(mask) > 0]

    was, now = (np.median(pixels(each, *trunk), axis=0) for each in (before, after))
    had, left = (
        (np.abs(pixels(each, *around) - was).max(1) <= SAME_COLOUR).sum() for each in (before, after)
    )
    return np.abs(now - was).max() > SAME_COLOUR and left < had * MIN_COLOUR_KEPT


def what_is_covered(region: Region, person: Instance, before: Scene, after: Scene) -> str | None:
    """What the person has been drawn over. A pose model prefers a limb in front to one that is hidden."""
    person, step = same_person(person, before) or person, bone_length(person) / 10
    if (match := same_person(person, after)) is None:
        return None
    for other in (each for each in before.instances if each is not person and overlap(each.box, region.box)):
        left, top = np.max([other.box[:2], region.box[:2], (0, 0)], axis=0)
        right, bottom = np.min([other.box[2:], region.box[2:], person.shape[::-1]], axis=0)
        pixels = product(
            *(np.arange(*ends, step).astype(int).tolist() for ends in ((top, bottom), (left, right)))
        )
        taken = sum(
            other.covers(*each) and match.covers(*each) and not person.covers(*each) for each in pixels
        )
        if taken / 100 > MAX_OVERPAINT_AREA and (other not in before.people or is_clear(other)):
            return f"paints over the {other.label}"
    return None
