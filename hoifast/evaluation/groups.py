"""Scores one split: by category, averaged, and as paired differences from a baseline."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hoifast.evaluation.analysis import Analysis
from hoifast.evaluation.bootstrap import Average, Draws, Estimate, Values, draw, draw_whole, seed_of
from hoifast.evaluation.distances import Array, frechet_distance, kernel_terms, mean_kernels, moments
from hoifast.evaluation.folders import Entry, ImageSet
from hoifast.evaluation.interactions import IN_SPLIT, Interaction
from hoifast.evaluation.metrics import BINS

Scores = dict[str, dict[str, Estimate]]  # by set and metric
NO_CATEGORY = "no category"
LEAST_PAIRS = 10  # with fewer, a bootstrap interval excludes zero by chance far more than once in twenty


class Part(NamedTuple):
    """Some images of one set, and their quantities."""

    entries: Sequence[Entry]
    values: Values


@dataclass
class Group:
    name: str
    members: list[Interaction | None]  # the categories that have images; None stands for images without one
    candidates: Sequence[Interaction]  # among which R-accuracy retrieves
    scores: Scores = field(default_factory=dict)
    differences: Scores = field(default_factory=dict)  # from the baseline, over the images that both have
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    pairs: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    by_category: dict[str, Scores] = field(default_factory=dict)
    by_image: dict[str, list[Part]] = field(default_factory=lambda: defaultdict(list))  # means' quantities


def form_groups(sets: Iterable[ImageSet]) -> list[Group]:
    """Each split of which over half is there, and then the rest. A few categories belong to two splits."""
    present = {entry.category_name: entry.category for images in sets for entry in images.entries}
    groups, rest = [], dict(sorted(present.items()))
    for split, members in IN_SPLIT.items():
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


@dataclass(frozen=True)
class Scorer:
    analysis: Analysis
    sets: Sequence[ImageSet]
    real: ImageSet | None
    baseline: str
    pooled: bool  # distributions are compared whole, because one side has no categories
    confidences: Mapping[Path, Mapping[str, float]]  # HOIF's

    def score(self, group: Group) -> None:
        """Fills in `group`. Only one category's quantities are in memory at a time."""
        everyone = [*self.sets, *filter(None, [self.real])]
        chosen = {each.name: self._sorted(each, group) for each in everyone}
        whole = {name: [entry for part in parts.values() for entry in part] for name, parts in chosen.items()}
        if self.real and self.pooled:
            whole[self.real.name] = self.real.entries
        averages: dict[str, Average] = defaultdict(Average)
        differences: dict[str, Average] = defaultdict(Average)

        def add(draws: dict[str, Draws], gaps: dict[str, Draws]) -> dict[str, Draws]:
            for totals, own in (averages, draws), (differences, gaps):
                for name, each in own.items():
                    totals[name].add(each)
            return draws

        for category in group.members:
            label, key = (category.label, category.name) if category else (NO_CATEGORY, "")
            parts = {each.name: self._part(each, chosen[each.name].get(key, []), group) for each in everyone}
            draws = add(*self._draws(parts, seed_of(label)))
            group.by_category[label] = {name: Average(each).estimates() for name, each in draws.items()}
            for name, (entries, values) in parts.items():
                group.counts[name] += len(entries)
                group.pairs[name] += len(_paired(entries, parts[self.baseline].entries))
                group.by_image[name].append(
                    Part(entries, {q: values[q].copy() for q in values if q not in BINS})
                )
        if self.real and self.pooled:
            poses = {each.name: self.analysis.poses(each, whole[each.name]) for each in everyone}
            parts = {name: Part(whole[name], {q: v[q] for q in v if q in BINS}) for name, v in poses.items()}
            add(*self._draws(parts, 0))
        if self.real and len(whole[self.real.name]) > 1:
            add(self._frechet(self.real, whole), {})
            add(*self._kid(self.real, whole))

        group.scores = {
            each.name: averages[each.name].estimates() for each in everyone if group.counts[each.name]
        }
        group.differences = {name: each.estimates(differences=True) for name, each in differences.items()}
        for name, own in group.differences.items():
            if group.pairs[name] < LEAST_PAIRS:
                group.differences[name] = {metric: Estimate(each.value) for metric, each in own.items()}

    @staticmethod
    def _sorted(images: ImageSet, group: Group) -> dict[str, list[Entry]]:
        parts: dict[str, list[Entry]] = {each.name if each else "": [] for each in group.members}
        for entry in sorted(images.entries, key=lambda entry: entry.stem):
            parts.get(entry.category_name, []).append(entry)
        return parts

    def _part(self, images: ImageSet, entries: Sequence[Entry], group: Group) -> Part:
        poses = self.analysis.poses(images, entries)
        values = {name: rows for name, rows in poses.items() if not (self.pooled and name in BINS)}
        values |= self.analysis.matches(images, entries, group.candidates)
        if entries and entries[0].category and (found := self.confidences.get(images.folder)) is not None:
            values["hoif"] = np.array([found.get(entry.name, 0.0) for entry in entries])
        return Part(entries, values)

    def _draws(self, parts: Mapping[str, Part], seed: int) -> tuple[dict[str, Draws], dict[str, Draws]]:
        """Each set's, and those of its difference from the baseline."""
        reference = parts[self.real.name].values if self.real else {}
        draws = {each.name: draw(parts[each.name].values, reference, seed) for each in self.sets}

        def on(name: str, rows: list[int]) -> Draws:
            if rows == list(range(len(parts[name].entries))):
                return draws[name]
            return draw(
                {quantity: each[rows] for quantity, each in parts[name].values.items()}, reference, seed
            )

        gaps: dict[str, Draws] = {}
        for name in draws:
            if name != self.baseline and (
                pairs := _paired(parts[name].entries, parts[self.baseline].entries)
            ):
                ours, theirs = on(name, list(pairs)), on(self.baseline, list(pairs.values()))
                gaps[name] = {metric: ours[metric] - theirs[metric] for metric in ours if metric in theirs}
        if self.real:
            draws[self.real.name] = draw(reference, {}, seed)
        return {name: each for name, each in draws.items() if each}, gaps

    def _frechet(self, real: ImageSet, whole: Mapping[str, Sequence[Entry]]) -> dict[str, Draws]:
        """Values without replicates: their bias, which resampling cannot show, outweighs their spread."""
        found: dict[str, Draws] = defaultdict(dict)
        for role, metric in ("inception", "fid"), ("dino", "fd_dino"):
            if role in self.analysis.extractors:
                reference = moments(self.analysis.features(role, real, whole[real.name]))
                for each in (each for each in self.sets if len(whole[each.name]) > 1):
                    own = moments(self.analysis.features(role, each, whole[each.name]))
                    found[each.name][metric] = np.array([frechet_distance(own, reference)])
        return found

    def _kid(
        self, real: ImageSet, whole: Mapping[str, Sequence[Entry]]
    ) -> tuple[dict[str, Draws], dict[str, Draws]]:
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

        draws: dict[str, Draws] = {}
        gaps: dict[str, Draws] = {}
        for name in (name for name in sets if len(whole[name]) > 1):
            draws[name] = {"kid": on(name, tuple(range(len(whole[name]))))}
            if name != self.baseline and len(pairs := _paired(whole[name], whole[self.baseline])) > 1:
                gaps[name] = {"kid": on(name, tuple(pairs)) - on(self.baseline, tuple(pairs.values()))}
        return draws, gaps


def _paired(ours: Sequence[Entry], theirs: Sequence[Entry]) -> dict[int, int]:
    """The places of the images that are on both sides."""
    places = {entry.pairing: index for index, entry in enumerate(theirs)}
    return {index: places[entry.pairing] for index, entry in enumerate(ours) if entry.pairing in places}
