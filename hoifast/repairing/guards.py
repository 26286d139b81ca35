"""What a candidate may not do, however much a pose model likes it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import Box, area, overlap
from hoifast.perception.findings import bone_length, counterpart, is_clear, same_person
from hoifast.perception.instances import Instance
from hoifast.perception.scene import Scene
from hoifast.repairing.limbs import draw, trunk_of
from hoifast.repairing.records import Region

MAX_LOST_AREA = 0.1  # of an object or another person, in limb lengths squared
SAME_COLOUR = 40  # in 8-bit levels
MIN_COLOUR_KEPT = 0.4  # the share of the pixels in a garment's colour that must remain


def what_is_lost(region: Region, before: Scene, after: Scene) -> str | None:
    """Of the people and things that reach into `region`. What a user has marked whole may go."""
    was, now = (sum(overlap(each.box, region.box) > 0 for each in scene.people) for scene in (before, after))
    if now > was:  # a loose piece of a limb is detected as one too
        return "adds a person"
    for thing in before.instances:
        inside, is_person = overlap(thing.box, region.box) / max(area(thing.box), 1), thing in before.people
        if not inside or (region.marked and inside > 0.8) or (is_person and not is_clear(thing)):
            continue
        if _counterpart(thing, after) is None:
            return f"loses {'a' if is_person else 'the'} {thing.label}"
    return None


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


def what_is_cut_into(
    region: Region, person: Instance, before: Scene, after: Scene, *, may_cover: bool
) -> str | None:
    """What has lost a part of itself. A pose model prefers a limb in front, or with nothing around it."""
    left, top, right, bottom = map(int, region.box)
    window, limit = np.s_[top:bottom, left:right], MAX_LOST_AREA * bone_length(person) ** 2
    person = same_person(person, before) or person
    grown = (same_person(person, after) or person).mask[window] & ~person.mask[window]
    for thing in before.instances:
        if thing is person or (thing in before.people and not is_clear(thing)):
            continue
        had, has = thing.mask[window], (_counterpart(thing, after) or thing).mask[window]
        covered = np.count_nonzero(had & grown)
        if covered > limit and not may_cover:
            return f"paints over the {thing.label}"
        if np.count_nonzero(had) - np.count_nonzero(has) - covered > limit:  # net, since outlines jitter
            return f"erases part of the {thing.label}"
    return None


def _counterpart(thing: Instance, after: Scene) -> Instance | None:
    return counterpart(thing, (each for each in after.instances if each.label == thing.label))
