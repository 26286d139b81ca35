"""Chooses among a region's candidates. Confidence alone can favour harm, so guards come first."""

from collections.abc import Sequence

from PIL.Image import Image

from hoifast.methods.region import Region
from hoifast.methods.region_crop import RegionCrop
from hoifast.perception.findings import (
    CLEAR_GAIN,
    FACE,
    HANDS,
    PART_NAMES,
    TOUCH,
    gaps,
    is_clear,
    part_rows,
    same_person,
)
from hoifast.perception.scene import Scene
from hoifast.rounds import Round

PRICE = 0.005  # of one person's score, for each 8-bit level of `RegionCrop.change`
CONTACT_WORTH = 0.02  # of the same, for touching an object that the picture had lost touch with
RECOLOURED = 40  # 8-bit levels


def judge(
    start: Round, view: RegionCrop, proposals: Sequence[Round], crops: Sequence[Image | None], *, priced: bool
) -> tuple[int | None, list[str]]:
    """The winner's index, if any beats `start`, and the verdict on each. `crops` show the proposals.

    Where the user has said what is broken, the best harmless candidate wins whatever its gain. A caller's
    score is in units of its own, and is not `priced`.
    """
    before, region = start.scene, view.region
    assert before is not None
    verdicts, merits = [], {}
    for index, (proposal, crop) in enumerate(zip(proposals, crops, strict=True)):
        if (after := proposal.scene) is None or crop is None:
            verdicts.append("flagged by the safety checker")
            continue
        merit = gain = proposal.gain_over(start)
        if priced:
            merit = gain * max(1, len(before.people)) - PRICE * view.change(crop)
            merit += CONTACT_WORTH * (_touches(after) - _touches(before))
        if harm := _harm(before, after):
            verdicts.append(harm)
        elif view.recolouring(crop) > RECOLOURED:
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


def _harm(before: Scene, after: Scene) -> str | None:
    """What `after` has lost."""
    people, remaining = (
        [each for each in scene.people if is_clear(each, scene)] for scene in (before, after)
    )
    if len(remaining) > len(before.people) > 0:
        return "adds a person"
    if lost := {each.label for each in before.objects} - {each.label for each in after.instances}:
        return f"loses the {min(lost)}"
    sound = before.calibration.weak_band[1]
    for person in people:
        if (match := same_person(person, after)) is None or len(remaining) < len(people):
            return "loses a person"
        was, now = part_rows(person)[:, 2], part_rows(match)[:, 2]
        for index, name in enumerate(PART_NAMES):
            if now[index] < was[index] - CLEAR_GAIN and (index in HANDS or was[index] > sound >= now[index]):
                return f"spoils the {'face' if index in FACE else name}"
        if gaps(person, before).min() <= TOUCH < gaps(match, after).min() / 1.5:
            return "loses the contact"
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
