"""Scores one split: by category, averaged, and as paired differences from a baseline."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from hoifast.evaluation.analysis import Analysis
from hoifast.evaluation.bootstrap import Average, Draws, Estimate, Values, draw, draw_whole, seed_of
from hoifast.evaluation.detections import Detections
from hoifast.evaluation.distances import frechet_distance, kernel_terms, mean_kernels, moments
from hoifast.evaluation.folders import Entry, ImageSet
from hoifast.evaluation.interactions import IN_SPLIT, Interaction
from hoifast.evaluation.metrics import BINS, METRICS

Scores = dict[str, dict[str, Estimate]]  # by set and metric
DrawsBySet = dict[str, Draws]
NO_CATEGORY = "no category"
MIN_PAIRS = 10  # with fewer, a bootstrap interval excludes zero by chance far more than once in twenty


class Measured(NamedTuple):
    """Some images of one set, and their quantities."""

    entries: Sequence[Entry]
    values: Values

    def only(self, names: Container[str]) -> "Measured":
        return Measured(self.entries, {name: rows for name, rows in self.values.items() if name in names})


@dataclass
class Group:
    name: str
    members: list[Interaction | None]  # the categories that have images; None stands for images without one
    candidates: Sequence[Interaction]  # among which R-accuracy retrieves
    scores: Scores = field(default_factory=dict)
    differences: Scores = field(default_factory=dict)  # from the baseline, over the images that both have
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    pairs: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    unshared: list[str] = field(default_factory=list)  # members that some set lacks, and no score covers
    partial: dict[str, str] = field(default_factory=dict)  # by metric, such as "18 of 91 categories"
    by_category: dict[str, Scores] = field(default_factory=dict)
    # By set, with an entry for each member. A quantity with `BINS` is its distance from the real median.
    by_image: dict[str, list[Measured]] = field(default_factory=lambda: defaultdict(list))


def form_groups(sets: Iterable[ImageSet], *, splits: bool = True) -> list[Group]:
    """A group for each split that has over half of its categories, and one for all other categories."""
    present = {entry.category_name: entry.category for images in sets for entry in images.entries}
    groups, rest = [], dict(sorted(present.items()))
    for split, members in IN_SPLIT.items() if splits else ():
        names = [each.name for each in members if each.name in present]
        if len(names) > len(members) / 2:
            candidates = [present.get(each.name) or each for each in members]
            groups.append(Group(split, [present[name] for name in names], candidates))
            rest = {name: each for name, each in rest.items() if name not in names}
    if rest:
        others = list(rest.values())
        groups.append(Group("other" if groups else "all", others, list(filter(None, others))))
    return groups


def has_categories(images: ImageSet) -> bool:
    return any(entry.category for entry in images.entries)


@dataclass(frozen=True)
class Comparison:
    analysis: Analysis
    sets: Sequence[ImageSet]
    real: ImageSet | None
    baseline: str
    detections: Detections

    @property
    def all_sets(self) -> list[ImageSet]:
        return [*self.sets, *filter(None, [self.real])]

    @cached_property
    def pools_poses(self) -> bool:
        """Whether distributions are compared whole, because one side has no categories."""
        return not all(map(has_categories, self.all_sets))

    @cached_property
    def detected(self) -> set[str]:
        return {each.name for each in self.sets if self.detections.covers(each)}

    @cached_property
    def weighs_images(self) -> bool:
        """Whether a mean is over images, as in GeCHO's tables, and not over categories, as in SA-HOI's."""
        return any(each.is_inpainted or not has_categories(each) for each in self.sets)

    @cached_property
    def image_means(self) -> set[str]:
        """The metrics that are means over all images. SA-HOI's script always takes such a mean."""
        means = {key for key, each in METRICS.items() if each.is_mean}
        return means if self.weighs_images else {"hoif_script"}

    def score(self, group: Group) -> None:
        """Fills in `group`. Only one category's poses and features are in memory at a time."""
        chosen = {each.name: _by_category(each, group) for each in self.all_sets}
        present = [each for each in self.sets if any(chosen[each.name].values())]
        needed = present if all(map(has_categories, self.sets)) else []
        averages: dict[str, Average] = defaultdict(Average)
        differences: dict[str, Average] = defaultdict(Average)
        covered: dict[str, list[Measured]] = defaultdict(list)
        measured = Counter[str]()  # categories, by metric

        def add(draws: DrawsBySet, gaps: DrawsBySet, metrics: Container[str] = METRICS) -> None:
            for totals, own in (averages, draws), (differences, gaps):
                for name, each in own.items():
                    totals[name].add({metric: values for metric, values in each.items() if metric in metrics})

        for category in group.members:
            label, key = (category.label, category.name) if category else (NO_CATEGORY, "")
            parts = {each.name: self._measure(each, chosen[each.name][key], group) for each in self.all_sets}
            draws, gaps = self._draws(parts, seed_of(label))
            group.by_category[label] = {name: Average(each).estimates() for name, each in draws.items()}
            reference = parts[self.real.name].values if self.real else {}
            for name, part in parts.items():
                group.by_image[name].append(Measured(part.entries, _per_image(part.values, reference)))
            if not all(parts[each.name].entries for each in needed):
                group.unshared.append(label)
                continue
            add(draws, gaps, averaged := self._averaged(draws, needed))
            found = {key for each in self.sets for key in draws.get(each.name, ())}
            measured.update(key for key in found if key in averaged or key in self.image_means)
            for name, part in parts.items():
                covered[name].append(group.by_image[name][-1].only(self.image_means))
                group.counts[name] += len(part.entries)
                group.pairs[name] += len(_paired(part.entries, parts[self.baseline].entries))

        shared = len(group.members) - len(group.unshared)
        group.partial = {key: f"{n} of {shared} categories" for key, n in measured.items() if n < shared}
        means = {each.name: _joined(covered[each.name]) for each in self.all_sets}
        add(*self._draws(means, 0))
        whole = {name: part.entries for name, part in means.items()}
        if self.real and self.pools_poses:
            whole[self.real.name] = self.real.entries
            poses = {each.name: self.analysis.poses(each, whole[each.name]) for each in self.all_sets}
            add(*self._draws({name: Measured(whole[name], poses[name]).only(BINS) for name in poses}, 0))
        if self.real and len(whole[self.real.name]) > 1:
            add(self._frechet(self.real, whole), {})
            if "inception" in self.analysis.extractors:
                add(*self._kid(self.real, whole))

        group.scores = {e.name: averages[e.name].estimates() for e in self.all_sets if group.counts[e.name]}
        group.differences = {name: each.estimates(differences=True) for name, each in differences.items()}
        for name, own in group.differences.items():
            if group.pairs[name] < MIN_PAIRS:
                group.differences[name] = {metric: Estimate(each.value) for metric, each in own.items()}

    def _averaged(self, draws: DrawsBySet, needed: Sequence[ImageSet]) -> set[str]:
        """The metrics in which a category counts: those that it has in every set that can have them."""
        detected = [each for each in needed if each.name in self.detected]
        sets = {key: detected if "detections" in each.needs else needed for key, each in METRICS.items()}
        shared = {key for key in METRICS if all(key in draws.get(each.name, {}) for each in sets[key])}
        return shared - self.image_means

    def _measure(self, images: ImageSet, entries: Sequence[Entry], group: Group) -> Measured:
        poses = self.analysis.poses(images, entries)
        values = {name: rows for name, rows in poses.items() if not (self.pools_poses and name in BINS)}
        values |= self.analysis.matches(images, entries, group.candidates)
        values |= self.analysis.verbs(images, entries)
        values |= self.detections.values(images, entries)
        return Measured(entries, values)

    def _compared(
        self, entries: Mapping[str, Sequence[Entry]], draws_of: Callable[[str, tuple[int, ...]], Draws]
    ) -> tuple[DrawsBySet, DrawsBySet]:
        """Each set's draws, and their difference from the baseline's on the images that pair up.

        `draws_of` takes a set's name, and the places of the images to use among its `entries`.
        """
        draws_of = cache(draws_of)
        gaps: DrawsBySet = {}
        draws = {each.name: draws_of(each.name, tuple(range(len(entries[each.name])))) for each in self.sets}
        for name in draws:
            if name != self.baseline and (pairs := _paired(entries[name], entries[self.baseline])):
                ours, theirs = draws_of(name, tuple(pairs)), draws_of(self.baseline, tuple(pairs.values()))
                gaps[name] = {metric: ours[metric] - theirs[metric] for metric in ours if metric in theirs}
        return {name: each for name, each in draws.items() if each}, gaps

    def _draws(self, parts: Mapping[str, Measured], seed: int) -> tuple[DrawsBySet, DrawsBySet]:
        """`_compared` for the quantities that each image has. The real images get their means too."""
        reference = parts[self.real.name].values if self.real else {}

        def draws_of(name: str, rows: tuple[int, ...]) -> Draws:
            return draw({key: each[list(rows)] for key, each in parts[name].values.items()}, reference, seed)

        draws, gaps = self._compared({name: part.entries for name, part in parts.items()}, draws_of)
        if self.real and (means := draw(reference, {}, seed)):
            draws[self.real.name] = means
        return draws, gaps

    def _frechet(self, real: ImageSet, whole: Mapping[str, Sequence[Entry]]) -> DrawsBySet:
        """Values without replicates: their bias, which resampling cannot show, outweighs their spread."""
        found: DrawsBySet = defaultdict(dict)
        for role, metric in ("inception", "fid"), ("dino", "fd_dino"):
            if role in self.analysis.extractors:
                reference = moments(self.analysis.features(role, real, whole[real.name]))
                for each in (each for each in self.sets if len(whole[each.name]) > 1):
                    own = moments(self.analysis.features(role, each, whole[each.name]))
                    found[each.name][metric] = np.array([frechet_distance(own, reference)])
        return found

    def _kid(self, real: ImageSet, whole: Mapping[str, Sequence[Entry]]) -> tuple[DrawsBySet, DrawsBySet]:
        reference = self.analysis.features("inception", real, whole[real.name])
        among_real, sets = float(mean_kernels(reference).mean()), {each.name: each for each in self.sets}

        def draws_of(name: str, rows: tuple[int, ...]) -> Draws:
            if len(entries := [whole[name][row] for row in rows]) < 2:
                return {}
            features = self.analysis.features("inception", sets[name], entries)
            terms = kernel_terms(features, reference, among_real)
            return {"kid": draw_whole(terms, [entry.category_name for entry in entries])}

        return self._compared(whole, draws_of)


def _paired(ours: Sequence[Entry], theirs: Sequence[Entry]) -> dict[int, int]:
    """The places of the images that are on both sides, with one stored seed and the same inpainted boxes."""
    places, pairs = {entry.pairing: index for index, entry in enumerate(theirs)}, {}
    for index, entry in enumerate(ours):
        if entry.seed is not None and (place := places.get(entry.pairing)) is not None:
            boxes = entry.boxes, theirs[place].boxes
            if not all(boxes) or boxes[0] == boxes[1]:
                pairs[index] = place
    return pairs


def _by_category(images: ImageSet, group: Group) -> dict[str, list[Entry]]:
    parts: dict[str, list[Entry]] = {each.name if each else "": [] for each in group.members}
    for entry in sorted(images.entries, key=lambda entry: entry.stem):
        parts.get(entry.category_name, []).append(entry)
    return parts


def _per_image(values: Values, real: Values) -> Values:
    """One number an image for each quantity. Where the thing was not found, it is NaN."""
    numbers = {name: rows.copy() for name, rows in values.items() if name not in BINS}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a row may be all NaN
        for name in BINS.keys() & values.keys() & real.keys():
            gaps = np.abs(values[name] - np.nanmedian(real[name], axis=0))
            numbers[name] = np.nanmean(gaps.reshape(len(gaps), -1), axis=1)
    return numbers


def _joined(parts: Sequence[Measured]) -> Measured:
    names = {name for part in parts for name in part.values}
    values = {
        name: np.concatenate([part.values.get(name, np.full(len(part.entries), np.nan)) for part in parts])
        for name in sorted(names)
    }
    return Measured([entry for part in parts for entry in part.entries], values)
