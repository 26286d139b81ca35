"""Arranges an evaluation for report.html: its tables, charts and pictures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hoifast.evaluation import bootstrap, distances
from hoifast.evaluation.bootstrap import Estimate
from hoifast.evaluation.groups import Group, Scores
from hoifast.evaluation.metrics import BINS, METRICS, Metric
from hoifast.evaluation.models import OPTIONS
from hoifast.evaluation.scoring import FAVOURED, Evaluation
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri, render
from hoifast.reports.charts import Chart, Mark, chart

PLOTTED = "pcs_body", "pdd_body_kl", "hodd_body_kl", "hoif", "r_top1", "clip_distance"
RANKING = "pcs_body", "clip_distance", "hoif"  # the first that there is picks the pictures


class Picture(NamedTuple):
    uri: str
    value: float


def page(evaluation: Evaluation) -> str:
    names = [each.name for each in evaluation.sets]
    return render(
        "evaluation/report.html",
        evaluation=evaluation,
        names=names,
        favoured=FAVOURED,
        rows=rows,
        verdict=verdict,
        difference_charts=_difference_charts,
        category_charts=lambda group: _category_charts(group, names),
        gallery=_gallery(evaluation),
        reasons=reasons(evaluation),
        options=OPTIONS,
        constants={"bins": BINS, "bootstrap": bootstrap, "distances": distances},
    )


def rows(scores: Scores) -> dict[str, Metric]:
    """The metrics that some set has, in the tables' order."""
    return {key: metric for key, metric in METRICS.items() if any(key in own for own in scores.values())}


def verdict(metric: Metric, difference: Estimate | None) -> str:
    """Empty unless the interval of the paired difference excludes zero."""
    if difference is None or not difference.excludes_zero:
        return ""
    return "good" if (difference.value > 0) == metric.higher else "bad"


def reasons(evaluation: Evaluation) -> dict[str, list[str]]:
    """The names of the metrics that were not computed, by reason."""
    found: dict[str, list[str]] = defaultdict(list)
    for key, reason in evaluation.not_computed.items():
        found[reason].append(METRICS[key].label)
    return found


def _marks(metric: Metric, estimates: Iterable[Estimate | None]) -> list[Mark | None]:
    return [each and Mark(*(metric.scaled(end) for end in each if end is not None)) for each in estimates]


def _difference_charts(group: Group) -> Iterator[tuple[Metric, Chart]]:
    for key, metric in rows(group.differences).items():
        if key in PLOTTED:
            marks = {name: _marks(metric, [own.get(key)]) for name, own in group.differences.items()}
            yield metric, chart([metric.label], marks)


def _category_charts(group: Group, names: list[str]) -> Iterator[tuple[Metric, Chart]]:
    for key in PLOTTED if len(group.members) > 1 else ():
        metric, marks = METRICS[key], {}
        for label, scores in group.by_category.items():
            if any(row := _marks(metric, (scores.get(name, {}).get(key) for name in names))):
                marks[label] = row
        means = {label: np.mean([mark.value for mark in row if mark]) for label, row in marks.items()}
        best_first = sorted(marks, key=means.__getitem__, reverse=metric.higher)
        if marks:
            yield metric, chart(names, {label: marks[label] for label in best_first}, zero=False)


def _gallery(evaluation: Evaluation) -> dict[str, Any] | None:
    """Sections of rows. A row is one file name, with the picture of each set that has it."""
    sets = {each.name: each for each in evaluation.sets}
    parts = [(name, part) for group in evaluation.groups for name in sets for part in group.by_image[name]]
    key = next((key for key in RANKING if any(key in part.values for _, part in parts)), None)
    if key is None:
        return None
    found: dict[str, dict[str, tuple[str, float]]] = defaultdict(dict)
    for name, (entries, values) in parts:
        for entry, value in zip(entries, values.get(key, ()), strict=False):
            if not np.isnan(value):
                found[entry.stem][name] = entry.name, float(value)

    sign, count = 1 if METRICS[key].higher else -1, 6 if len(sets) == 1 else 4

    def ends(merits: Mapping[str, float]) -> tuple[list[str], list[str]]:
        ranked = sorted(merits, key=merits.__getitem__, reverse=True)
        return ranked[: min(count, (len(ranked) + 1) // 2)], ranked[::-1][: min(count, len(ranked) // 2)]

    best, worst = ends({stem: sign * np.mean([v for _, v in row.values()]) for stem, row in found.items()})
    sections = {"Best": best, "Worst": worst}
    first, last = evaluation.baseline, next((n for n in reversed(sets) if n != evaluation.baseline), None)
    if last is not None:
        gains = {
            s: sign * (row[last][1] - row[first][1]) for s, row in found.items() if {first, last} <= set(row)
        }
        up, down = ends(gains)
        sections[f"Where {last} gains most on {first}"] = [stem for stem in up if gains[stem] > 0]
        sections[f"Where {last} loses most to {first}"] = [stem for stem in down if gains[stem] < 0]

    def pictures(stem: str) -> dict[str, Picture]:
        row = found[stem].items()
        return {
            name: Picture(data_uri(read_image(sets[name].folder / file)), value)
            for name, (file, value) in row
        }

    shown = {title: {stem: pictures(stem) for stem in stems} for title, stems in sections.items() if stems}
    return {"metric": METRICS[key], "sections": shown}
