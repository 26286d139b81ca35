"""Scores one split: by category, averaged, and as paired differences from a baseline."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from hoifast.evaluation.analysis import Analysis
from hoifast.evaluation.bootstrap import Average, Draws, Estimate, Values, draw, draw_whole, seed_of
from hoifast.evaluation.detections import Detections
from hoifast.evaluation.distances import Array, frechet_distance, kernel_terms, mean_kernels, moments
from hoifast.evaluation.folders import Entry, ImageSet
from hoifast.evaluation.interactions import IN_SPLIT, Interaction
from hoifast.evaluation.metrics import BINS, METRICS

Scores = dict[str, dict[str, Estimate]]  # by set and metric
DrawsBySet = dict[str, Draws]
NO_CATEGORY = "no category"
LEAST_PAIRS = 10  # with fewer, a bootstrap interval excludes zero by chance far more than once in twenty


class Measured(NamedTuple):
    """Some images of one set, and their quantities."""

    entries: Sequence[Entry]
    values: Values

    def only(self, wanted: Callable[[str], bool]) -> "Measured":
        return Measured(self.entries, {name: rows for name, rows in self.values.items() if wanted(name)})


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
    """Each split of which over half is there, and then the rest. A few categories belong to two splits."""
    present = {entry.category_name: entry.category for images in sets for entry in images.entries}
    groups, rest = [], dict(sorted(present.items()))
    for split, members in IN_SPLIT.items() if splits else ():
        names = [each.name for each in members if each.name in present]
        if len(names) > len(members) / 2:
            groups.append(
                Group(split, [present[name] for name in names], [present.get(m.name) or m for m in members])
            )
            rest = {name: each for name, each in rest.items() if name not in names}
    if rest:
        groups.append(
            Group("other" if groups else "all", list(rest.values()), list(filter(None, rest.values())))
        )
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
    def everyone(self) -> list[ImageSet]:
        return [*self.sets, *filter(None, [self.real])]

    @cached_property
    def pools_poses(self) -> bool:
        """Whether distributions are compared whole, because one side has no categories."""
        return not all(map(has_categories, self.everyone))

    @cached_property
    def detected(self) -> set[str]:
        return {each.name for each in self.sets if self.detections.covers(each)}

    @cached_property
    def weighs_images(self) -> bool:
        """Whether a mean is over images, as in GeCHO's tables, and not over categories, as in SA-HOI's."""
        return any(each.is_inpainted or not has_categories(each) for each in self.sets)

    def score(self, group: Group) -> None:
        """Fills in `group`. Only one category's poses and features are in memory at a time."""
        chosen = {each.name: _by_category(each, group) for each in self.everyone}
        present = [each for each in self.sets if any(chosen[each.name].values())]
        needed = present if all(map(has_categories, self.sets)) else []
        averages: dict[str, Average] = defaultdict(Average)
        differences: dict[str, Average] = defaultdict(Average)
        covered: dict[str, list[Measured]] = defaultdict(list)
        measured = Counter[str]()  # categories, by metric

        def add(draws: DrawsBySet, gaps: DrawsBySet, wanted: Callable[[str], bool] = lambda _: True) -> None:
            for totals, own in (averages, draws), (differences, gaps):
                for name, each in own.items():
                    totals[name].add({metric: values for metric, values in each.items() if wanted(metric)})

        for category in group.members:
            label, key = (category.label, category.name) if category else (NO_CATEGORY, "")
            parts = {each.name: self._measure(each, chosen[each.name][key], group) for each in self.everyone}
            draws, gaps = self._draws(parts, seed_of(label))
            group.by_category[label] = {name: Average(each).estimates() for name, each in draws.items()}
            reference = parts[self.real.name].values if self.real else {}
            for name, part in parts.items():
                group.by_image[name].append(Measured(part.entries, _per_image(part.values, reference)))
            if not all(parts[each.name].entries for each in needed):
                group.unshared.append(label)
                continue
            add(draws, gaps, (averaged := self._averaged(draws, needed)).__contains__)
            found = {key for each in self.sets for key in draws.get(each.name, ())}
            measured.update(key for key in found if key in averaged or self._is_mean_over_images(key))
            for name, part in parts.items():
                covered[name].append(group.by_image[name][-1].only(self._is_mean_over_images))
                group.counts[name] += len(part.entries)
                group.pairs[name] += len(_paired(part.entries, parts[self.baseline].entries))

        shared = len(group.members) - len(group.unshared)
        group.partial = {key: f"{n} of {shared} categories" for key, n in measured.items() if n < shared}
        means = {each.name: _joined(covered[each.name]) for each in self.everyone}
        add(*self._draws(means, 0))
        whole = {name: part.entries for name, part in means.items()}
        if self.real and self.pools_poses:
            whole[self.real.name] = self.real.entries
            poses = {
                e.name: Measured(whole[e.name], self.analysis.poses(e, whole[e.name])) for e in self.everyone
            }
            add(*self._draws({name: each.only(BINS.__contains__) for name, each in poses.items()}, 0))
        if self.real and len(whole[self.real.name]) > 1:
            add(self._frechet(self.real, whole), {})
            add(*self._kid(self.real, whole))

        group.scores = {e.name: averages[e.name].estimates() for e in self.everyone if group.counts[e.name]}
        group.differences = {name: each.estimates(differences=True) for name, each in differences.items()}
        for name, own in group.differences.items():
            if group.pairs[name] < LEAST_PAIRS:
                group.differences[name] = {metric: Estimate(each.value) for metric, each in own.items()}

    def _is_mean_over_images(self, metric: str) -> bool:
        return (
            metric in METRICS and METRICS[metric].is_mean and (self.weighs_images or metric == "hoif_script")
        )

    def _averaged(self, draws: DrawsBySet, needed: Sequence[ImageSet]) -> set[str]:
        """The metrics in which a category counts: those that it has in every set that can have them."""
        detected = [each for each in needed if each.name in self.detected]
        return {
            key
            for key, metric in METRICS.items()
            if not self._is_mean_over_images(key)
            and all(
                key in draws.get(s.name, {}) for s in (detected if "detections" in metric.needs else needed)
            )
        }

    def _measure(self, images: ImageSet, entries: Sequence[Entry], group: Group) -> Measured:
        pooled = BINS.keys() if self.pools_poses else ()
        values = {
            name: rows for name, rows in self.analysis.poses(images, entries).items() if name not in pooled
        }
        values |= self.analysis.matches(images, entries, group.candidates)
        values |= self.analysis.verbs(images, entries)
        values |= self.detections.values(images, entries)
        return Measured(entries, values)

    def _draws(self, parts: Mapping[str, Measured], seed: int) -> tuple[DrawsBySet, DrawsBySet]:
        """Each set's, and those of its difference from the baseline."""
        reference = parts[self.real.name].values if self.real else {}
        draws = {each.name: draw(parts[each.name].values, reference, seed) for each in self.sets}

        def on(name: str, rows: list[int]) -> Draws:
            if rows == list(range(len(parts[name].entries))):
                return draws[name]
            return draw(
                {quantity: each[rows] for quantity, each in parts[name].values.items()}, reference, seed
            )

        gaps: DrawsBySet = {}
        for name in draws:
            if name != self.baseline and (
                pairs := _paired(parts[name].entries, parts[self.baseline].entries)
            ):
                ours, theirs = on(name, list(pairs)), on(self.baseline, list(pairs.values()))
                gaps[name] = {metric: ours[metric] - theirs[metric] for metric in ours if metric in theirs}
        if self.real:
            draws[self.real.name] = draw(reference, {}, seed)
        return {name: each for name, each in draws.items() if each}, gaps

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
        """Each set's, and those of its difference from the baseline."""
        if "inception" not in self.analysis.extractors:
            return {}, {}
        reference = self.analysis.features("inception", real, whole[real.name])
        among_real, sets = float(mean_kernels(reference).mean()), {each.name: each for each in self.sets}

        @cache
        def on(name: str, rows: tuple[int, ...]) -> Array:
            entries = [whole[name][row] for row in rows]
            features = self.analysis.features("inception", sets[name], entries)
            terms = kernel_terms(features, reference, among_real)
            return draw_whole(terms, [entry.category_name for entry in entries])

        draws: DrawsBySet = {}
        gaps: DrawsBySet = {}
        for name in (name for name in sets if len(whole[name]) > 1):
            draws[name] = {"kid": on(name, tuple(range(len(whole[name]))))}
            if name != self.baseline and len(pairs := _paired(whole[name], whole[self.baseline])) > 1:
                gaps[name] = {"kid": on(name, tuple(pairs)) - on(self.baseline, tuple(pairs.values()))}
        return draws, gaps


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
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the mean of nothing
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
