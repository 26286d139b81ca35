"""Chooses among a region's candidates. Confidence alone can favour harm, so guards come first."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from PIL.Image import Image

from hoifast.boxes import overlap
from hoifast.methods.region import REACH, Region
from hoifast.methods.region_crop import RegionCrop
from hoifast.perception.contacts import outer_contours
from hoifast.perception.findings import (
    CLEAR_GAIN,
    FACE,
    HANDS,
    PART_NAMES,
    TOUCH,
    bone_length,
    counterpart,
    find,
    gaps,
    is_clear,
    part_rows,
    same_person,
)
from hoifast.perception.instances import Instance
from hoifast.perception.scene import Scene
from hoifast.rounds import Round

PRICE = 0.005  # of one person's score, for each 8-bit level of `RegionCrop.change`
CONTACT_WORTH = 0.02  # of the same, for touching an object that the picture had lost touch with
COVERED = 0.1  # square bones
BROKEN = 0.5  # a joint that is in view with less confidence is damaged, and not just partly hidden
OCCLUDED = 2  # hidden joints, from which on a person counts as standing behind the object
SURE = 0.8  # a detection with a lower score may come and go by chance


def judge(
    start: Round, view: RegionCrop, proposals: Sequence[Round], crops: Sequence[Image | None], *, priced: bool
) -> tuple[int | None, list[str]]:
    """The winner's index, if any beats `start`, and the verdict on each. `crops` show the proposals.

    Where the user has said what is broken, the best harmless candidate wins whatever its gain. A caller's
    score is in units of its own, and is not `priced`.
    """
    before, region = start.scene, view.region
    assert before is not None
    guarded = [before, *(_measured_to(before, (each,)) for each in _things_in(region, before))]
    stays_behind = region is not None and not _may_come_in_front(region, before)
    verdicts, merits = [], {}
    for index, (proposal, crop) in enumerate(zip(proposals, crops, strict=True)):
        if proposal.scene is None or crop is None:
            verdicts.append("flagged by the safety checker")
            continue
        after = _with_objects_of(before, proposal.scene)
        merit = gain = proposal.gain_over(start)
        if priced:
            merit = gain * max(1, len(before.people)) - PRICE * view.change(crop)
            merit += CONTACT_WORTH * (_touches(after) - _touches(before))
        harms = (_harm(each, _with_objects_of(each, after), view.spares_faces) for each in guarded)
        if harm := next(filter(None, harms), None):
            verdicts.append(harm)
        elif region and stays_behind and (label := _covered(region, before, after)):
            verdicts.append(f"paints over the {label}")
        elif view.is_recoloured(crop):
            verdicts.append("recolours the clothes")
        elif region and (gain <= 0 or (priced and not _mends(region, after))):
            verdicts.append("not clearly better")
        elif region and merit <= 0:
            verdicts.append("changes too much for its gain")
        else:
            verdicts.append("another is better")
            merits[index] = merit
    winner = max(merits, key=merits.__getitem__, default=None)
    if winner is not None:
        verdicts[winner] = "chosen"
    return winner, verdicts


def _with_objects_of(before: Scene, after: Scene) -> Scene:
    """`after`, measured to the same objects. Of two people, or two cups, a detector may favour either."""
    matches = (
        counterpart(each, (other for other in after.instances if other.label == each.label))
        for each in before.objects
    )
    objects = tuple(filter(None, matches))
    return after if objects in ((), after.objects) else _measured_to(after, objects)


def _measured_to(scene: Scene, objects: tuple[Instance, ...]) -> Scene:
    contours = [contour for each in objects for contour in outer_contours(each.mask)]
    return replace(scene, objects=objects, contours=contours)


def _things_in(region: Region | None, scene: Scene) -> list[Instance]:
    """What else a repaint could erase, such as the bag that a second person holds."""
    things = (each for each in scene.instances if each not in (*scene.people, *scene.objects))
    return [each for each in things if region and each.score >= SURE and overlap(each.box, region.box)]


def _harm(before: Scene, after: Scene, same_faces: bool) -> str | None:
    """What `after` has lost. A face that has kept its pixels has lost nothing, whatever its confidence."""
    people, remaining = (
        [each for each in scene.people if is_clear(each, scene)] for scene in (before, after)
    )
    if len(remaining) > len(before.people) > 0:
        return "adds a person"
    for thing in before.objects:
        had, left = (
            [each for each in scene.instances if each.label == thing.label] for scene in (before, after)
        )
        if len(left) < len(had) and counterpart(thing, left) is None:
            return f"loses the {thing.label}"
    sound = before.calibration.weak_band[1]
    for person in people:
        if (match := same_person(person, after)) is None or len(remaining) < len(people):
            return "loses a person"
        was, now = part_rows(person)[:, 2], part_rows(match)[:, 2]
        for index, name in enumerate(PART_NAMES):
            if same_faces and index in FACE:
                continue
            if now[index] < was[index] - CLEAR_GAIN and (index in HANDS or was[index] > sound >= now[index]):
                return f"spoils the {'face' if index in FACE else name}"
        if gaps(person, before).min() <= TOUCH < gaps(match, after).min() / 1.5:
            return "loses the contact"
    return None


def _may_come_in_front(region: Region, scene: Scene) -> bool:
    """A broken limb may be restored in front of the object, unless the person is already behind it."""
    person = region.person
    # A foot that shows beyond the object may be detected as somebody else, all of whose joints are hidden.
    reach = tuple(np.add(person.box, np.array([-1, -1, 1, 1]) * REACH * bone_length(person)))
    strays = (each for each in scene.people if overlap(each.box, reach) and not is_clear(each, scene))
    pieces = [person, *strays]
    hidden = sum(scene.people[each.person] in pieces and each.state == "hidden" for each in find(scene))
    return min(each.confidence for each in region.findings) < BROKEN and hidden < OCCLUDED


def _covered(region: Region, before: Scene, after: Scene) -> str | None:
    """What the person has been drawn over. A pose model prefers a limb in front to one that is hidden."""
    person, step = region.person, bone_length(region.person) / 10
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
        if taken / 100 > COVERED and (is_clear(other, before) if other in before.people else True):
            return other.label
    return None


def _mends(region: Region, after: Scene) -> bool:
    """Whether a weak part is clearly better."""
    match = same_person(region.person, after)
    if match is None:
        return False
    now = part_rows(match)[:, 2]
    return any(now[each.index] >= each.confidence + CLEAR_GAIN for each in region.findings)


def _touches(scene: Scene) -> bool:
    return any(gaps(person, scene).min() <= TOUCH for person in scene.people)
