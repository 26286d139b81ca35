"""Repaint each region several times, and keep a candidate only where the critic prefers it."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hoifast.boxes import Box
from hoifast.errors import InputError
from hoifast.imaging.composite import Composite, Size
from hoifast.imaging.crop import working_sizes
from hoifast.imaging.masks import broken_part
from hoifast.imaging.reading import ImageSource, read_photo
from hoifast.repairing.interfaces import CannotJudge, Critic, Painter, Verdict
from hoifast.repairing.pose_critic import PoseCritic
from hoifast.repairing.records import MAX_REPAINTS, Attempt, Candidate, Region, Regions, Repair
from hoifast.repairing.shared_crop import SharedCrop
from hoifast.repairing.yolo import load_regions
from hoifast.request import Request

GENTLEST = 2 / 3  # the last candidate's share of the strength

# A painter that may yield work to a scheduler. Its first argument is the round's number.
PainterJob = Callable[..., Generator[Any, Any, Sequence[Image.Image | None]]]


def repair(
    image: ImageSource,
    painter: Painter,
    critic: Critic | None = None,
    *,
    mask: ImageSource | None = None,
    regions: Regions | Path | str | None = None,
    candidates: int = 4,
    strength: float = 0.6,
    rounds: int = 3,
    seed: int = 0,
    size: int = 512,
) -> Repair:
    """Repairs a picture with any painter. `size` is the side of the pictures that it paints best.

    The critic, by default a `PoseCritic`, says what to try, unless `mask` or `regions` does.
    """

    def paint(_round: int, *arguments: Any) -> Generator[Any, Any, Sequence[Image.Image | None]]:
        yield from ()
        return painter(*arguments)

    options: dict[str, Any] = {"candidates": candidates, "strength": strength, "rounds": rounds}
    request, photo = Request("", method="resample", seed=seed % 2**63, **options), read_photo(image)
    regions = regions_to_try(broken_part(photo, request, mask), load_regions(regions))
    try:
        next(
            repairing(
                Composite(photo), paint, critic or PoseCritic(), regions, working_sizes(size, 8), request
            )
        )
    except StopIteration as end:
        return end.value
    raise AssertionError("a plain painter yields nothing")


def regions_to_try(broken: Image.Image | None, regions: Regions | None) -> Regions | None:
    """What the caller named, with a mask of what is `broken` or with `regions`."""
    if broken is not None and regions is not None:
        raise InputError("give either regions, or a mask or boxes", field="regions")
    return regions if broken is None else [Region.of_mask(broken)]


def repairing(
    source: Composite,
    paint: PainterJob,
    critic: Critic,
    regions: Regions | None,
    sizes: Sequence[Size],
    request: Request,
    show: Callable[[Composite], Image.Image] = Composite.preview,
    context: Callable[[Box], Box] | None = None,
) -> Generator[Any, Any, Repair]:
    """`repair` as a job, by the request's `candidates`, `strength`, `rounds`, `min_gain` and `seed`.

    `show` makes the picture that the critic sees. `context` says what the crop of a region's box must show.
    """
    if not request.rounds:
        return Repair(source, unjudged="no round was run")
    original = show(source).copy()  # a critic may resize it in place
    try:
        as_shown = _regions(critic.regions if regions is None else regions, original, source.size)
    except CannotJudge as reason:
        return Repair(source, unjudged=str(reason))
    if context:
        as_shown = {replace(each, context=context(each.box)): shown for each, shown in as_shown.items()}
    by_crop: dict[object, list[Region]] = defaultdict(list)
    for region in as_shown:
        by_crop[region.context or region].append(region)
    groups = list(by_crop.values())
    result = Repair(source, skipped=tuple(each.name for group in groups[MAX_REPAINTS:] for each in group))

    def judged(index: int, fresh: list[Candidate]) -> list[Candidate]:
        """Each is seen with the other regions' winners in place."""
        before = original if result.outcome == "left alone" else show(result.picture)
        shown = {each: show(_with_best(result, index, [each]).picture) for each in fresh if not each.verdict}
        return _with_verdicts(fresh, critic, as_shown[result.attempts[index].region], before, shown)

    for place, group in enumerate(groups[:MAX_REPAINTS]):
        crop, pending = SharedCrop(source, group, sizes), dict(enumerate(group, len(result.attempts)))
        result = replace(result, attempts=(*result.attempts, *(Attempt(each, crop.box) for each in group)))
        # Falling strengths let a small change win. A marked region must change, so it gets no less.
        least = request.strength * (1 if group[0].marked else GENTLEST)
        strengths = np.linspace(request.strength, least, request.candidates).tolist()
        for number in range(1, request.rounds + 1):
            seeds = (
                np.random.SeedSequence([request.seed, number, place]).generate_state(len(strengths)).tolist()
            )
            mask = crop.mask_of(pending.values())
            painted = yield from paint(number, crop.picture.copy(), mask.copy(), crop.box, seeds, strengths)
            painted = crop.fitted(painted, mask, len(seeds))
            for index, region in list(pending.items()):
                fresh = judged(index, [*map(partial(_candidate, crop, region), painted, seeds, strengths)])
                result = _with_best(result, index, fresh)
                # Only a near miss earns another round: a gain that was ruled out.
                near_miss = any(each.gain is not None and each.gain >= request.min_gain for each in fresh)
                if result.attempts[index].chosen is not None or not (near_miss or region.marked):
                    del pending[index]
            if not pending:
                break
    return result


def _regions(regions: Regions, shown: Image.Image, size: Size) -> dict[Region, Region]:
    """From each region in the pixels of a photo of `size` to the same in those of `shown`."""
    if callable(regions):
        return {each.scaled(shown.size, size): each for each in regions(shown)}
    return {each: each.scaled(size, shown.size) for each in regions}


def _candidate(
    crop: SharedCrop, region: Region, painted: Image.Image | None, seed: int, strength: float
) -> Candidate:
    """Its verdict is empty, unless no critic is needed to rule it out."""
    if painted is None:
        return Candidate(seed, strength, None, None, "withheld by the painter or safety checker")
    patch = crop.patch(region, painted)
    return Candidate(
        seed, strength, patch, None, "" if crop.photo.is_changed_by(patch) else "changes no pixel"
    )


def _with_verdicts(
    fresh: list[Candidate],
    critic: Critic,
    region: Region,
    before: Image.Image,
    shown: dict[Candidate, Image.Image],
) -> list[Candidate]:
    """With the critic's gains for those that are `shown`. The verdict stays empty if a candidate may win."""
    answers = critic.judge(region, before, list(shown.values())) if shown else []
    verdicts = [each if isinstance(each, Verdict) else Verdict(float(each)) for each in answers]
    if len(verdicts) != len(shown) or not all(math.isfinite(each.gain) for each in verdicts):
        raise InputError(f"the critic should give a finite gain for each of its {len(shown)} candidates")
    judged = {}
    for candidate, each in zip(shown, verdicts, strict=True):
        why = each.objection or ("" if each.gain > 0 or region.marked else "not better")
        judged[candidate] = replace(candidate, gain=float(each.gain), verdict=why)
    return [judged.get(each, each) for each in fresh]


def _with_best(result: Repair, index: int, candidates: Sequence[Candidate]) -> Repair:
    """Adds `candidates` to an attempt, and chooses the best of those that have no verdict yet."""
    attempts = list(result.attempts)
    every = [*attempts[index].candidates, *candidates]
    gains = {k: each.gain or 0 for k, each in enumerate(every) if not each.verdict}
    best = max(gains, key=gains.__getitem__, default=None)
    for k in gains:
        every[k] = replace(every[k], verdict="chosen" if k == best else "another is better")
    attempts[index] = replace(attempts[index], candidates=tuple(every), chosen=best)
    return replace(result, attempts=tuple(attempts))
