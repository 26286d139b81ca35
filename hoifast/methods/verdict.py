"""Chooses among a region's candidates. Confidence alone can favour harm, so guards come first."""

from collections.abc import Sequence

from hoifast.methods.region import Region
from hoifast.perception.findings import (
    CLEAR_GAIN,
    FACE,
    HANDS,
    PART_NAMES,
    TOUCH,
    gaps,
    part_rows,
    same_person,
)
from hoifast.perception.scene import Scene
from hoifast.rounds import Round

PRICE = 0.02  # of the score, for each 8-bit level of mean change over the crop
CONTACT_WORTH = 0.02  # of the score, for touching an object that the picture had lost touch with


def judge(
    start: Round, proposals: Sequence[Round], changes: Sequence[float], region: Region | None, *, priced: bool
) -> tuple[int | None, list[str]]:
    """The winner's index, if any beats `start`, and the verdict on each.

    With no `region` the user has said what is broken, so the best harmless candidate wins whatever its gain.
    A caller's own score is in units of its own, and is not `priced`.
    """
    assert start.scene is not None
    verdicts, merits = [], {}
    for index, (proposal, change) in enumerate(zip(proposals, changes, strict=True)):
        if proposal.scene is None:
            verdicts.append("flagged by the safety checker")
            continue
        merit = gain = proposal.gain_over(start)
        if priced:
            merit += CONTACT_WORTH * (_touches(proposal.scene) - _touches(start.scene)) - PRICE * change
        fault = _harm(start.scene, proposal.scene)
        if fault is None and region is not None:
            if gain <= 0 or (priced and not _mends(region, proposal.scene)):
                fault = "not clearly better"
            elif merit <= 0:
                fault = "changes too much for its gain"
        verdicts.append(fault or "another is better")
        if fault is None:
            merits[index] = merit
    winner = max(merits, key=merits.__getitem__, default=None)
    if winner is not None:
        verdicts[winner] = "chosen"
    return winner, verdicts


def _harm(before: Scene, after: Scene) -> str | None:
    """What `after` has lost."""
    if len(after.people) > len(before.people) > 0:
        return "adds a person"
    if lost := {each.label for each in before.objects} - {each.label for each in after.instances}:
        return f"loses the {min(lost)}"
    sound = before.weak_band[1]
    for person in before.people:
        if (match := same_person(person, after)) is None or len(after.people) < len(before.people):
            return "loses a person"
        was, now = part_rows(person)[:, 2], part_rows(match)[:, 2]
        for index, name in enumerate(PART_NAMES):
            if now[index] < was[index] - CLEAR_GAIN and (index in HANDS or was[index] > sound >= now[index]):
                return f"spoils the {'face' if index in FACE else name}"
        if gaps(person, before).min() <= TOUCH < gaps(match, after).min() / 1.5:
            return "loses the contact"
    return None


def _mends(region: Region, after: Scene) -> bool:
    """Whether a weak part is clearly better, or sound again."""
    match = same_person(region.person, after)
    if match is None:
        return False
    now = part_rows(match)[:, 2]
    return any(now[each.index] >= each.confidence + CLEAR_GAIN for each in region.findings)


def _touches(scene: Scene) -> bool:
    return any(gaps(person, scene).min() <= TOUCH for person in scene.people)
