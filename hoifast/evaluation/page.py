"""Arranges an evaluation for report.html: its tables, charts and pictures."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np

from hoifast.evaluation import bootstrap, distances
from hoifast.evaluation.bootstrap import Estimate
from hoifast.evaluation.detections import SCRIPT_FLOOR
from hoifast.evaluation.explorer import category_title, explorer_data
from hoifast.evaluation.groups import Group, Scores
from hoifast.evaluation.metrics import BINS, METRICS, Metric
from hoifast.evaluation.models import OPTIONS
from hoifast.evaluation.published import Published, caveats, counterparts
from hoifast.evaluation.scoring import FAVOURED, Evaluation
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri, render
from hoifast.reports.charts import Chart, Mark, chart

PLOTTED = "pcs_body", "pdd_body_kl", "hodd_body_kl", "hoif", "hoif_builtin", "r_top1", "clip_distance"
RANKING = "pcs_body", "clip_distance", "hoif"  # the first that there is picks the pictures

Pairing = tuple[str, str, int | None]  # an `Entry.pairing`


class Picture(NamedTuple):
    uri: str
    value: float


def page(evaluation: Evaluation) -> str:
    names = [each.name for each in evaluation.sets]
    script = Path(__file__).with_name("report.js").read_text(encoding="utf-8")
    return render(
        "evaluation/report.html",
        evaluation=evaluation,
        names=names,
        favoured=FAVOURED,
        rows=rows,
        verdict=verdict,
        beside_published=partial(_beside_published, evaluation),
        caveats=caveats,
        difference_charts=partial(_difference_charts, evaluation.baseline),
        category_charts=partial(_category_charts, evaluation),
        explorer=explorer_data(evaluation),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        gallery=_gallery(evaluation),
        reasons=reasons(evaluation),
        options=OPTIONS,
        constants={"bins": BINS, "bootstrap": bootstrap, "distances": distances, "floor": SCRIPT_FLOOR},
    )


def rows(scores: Scores) -> dict[str, Metric]:
    """The metrics that some set has, in the tables' order."""
    return {key: metric for key, metric in METRICS.items() if any(key in own for own in scores.values())}


def verdict(group: Group, name: str, key: str, baseline: str) -> str:
    """Whether a set is better or worse than the baseline, if the paired interval excludes zero.

    Nothing is marked that the two figures do not show: unpaired images can turn their order round.
    """
    difference = group.differences.get(name, {}).get(key)
    if difference is None or not difference.excludes_zero:
        return ""
    ours, theirs = (group.scores[each][key].value for each in (name, baseline))
    if (ours > theirs) != (difference.value > 0) or METRICS[key].shown(ours) == METRICS[key].shown(theirs):
        return ""
    return "good" if (difference.value > 0) == METRICS[key].higher else "bad"


def reasons(evaluation: Evaluation) -> dict[str, list[str]]:
    """The names of the metrics that were not computed, by reason."""
    found: dict[str, list[str]] = defaultdict(list)
    for key, reason in evaluation.not_computed.items():
        found[reason].append(METRICS[key].label)
    return found


def _beside_published(
    evaluation: Evaluation, group: Group
) -> tuple[dict[str, Published], Scores, dict[str, Metric]]:
    """The published rows, the scores of the sets that have one, and the metrics that both sides have."""
    published = counterparts(evaluation.sets, group)
    scores = {name: group.scores[name] for name in published}
    shared = {key for name, row in published.items() for key in row.values.keys() & scores[name].keys()}
    return published, scores, {key: metric for key, metric in METRICS.items() if key in shared}


def _marks(metric: Metric, estimates: Iterable[Estimate | None]) -> list[Mark | None]:
    return [each and Mark(*(metric.scaled(end) for end in each if end is not None)) for each in estimates]


def _varies(metric: Metric, estimates: Iterable[Estimate | None]) -> bool:
    """A chart of figures that all print alike would magnify their rounding."""
    return len({metric.shown(each.value) for each in estimates if each}) > 1


def _difference_charts(baseline: str, group: Group) -> Iterator[tuple[Metric, Chart]]:
    for key, metric in rows(group.differences).items():
        if key in PLOTTED and _varies(
            metric, (group.scores[name].get(key) for name in (baseline, *group.differences))
        ):
            marks = {name: _marks(metric, [own.get(key)]) for name, own in group.differences.items()}
            yield metric, chart([metric.label], marks)


def _category_charts(evaluation: Evaluation, group: Group) -> Iterator[tuple[Metric, Chart, dict[str, str]]]:
    """Each with a link for every label."""
    names = [each.name for each in evaluation.sets]
    for key in PLOTTED if len(group.members) > 1 else ():
        metric, marks = METRICS[key], {}
        for label, scores in group.by_category.items():
            if any(row := _marks(metric, (scores.get(name, {}).get(key) for name in names))):
                marks[label] = row
        means = {label: np.mean([mark.value for mark in row if mark]) for label, row in marks.items()}
        best_first = sorted(marks, key=means.__getitem__, reverse=metric.higher)
        links = {
            label: "#"
            + urlencode(
                {"category": category_title(evaluation, group, label), "metric": key}, errors="replace"
            )
            for label in marks
        }
        if _varies(
            metric, (own.get(name, {}).get(key) for own in group.by_category.values() for name in names)
        ):
            yield metric, chart(names, {label: marks[label] for label in best_first}, zero=False), links


def _gallery(evaluation: Evaluation) -> dict[str, Any] | None:
    """Sections of rows. A row has a file's name, and its picture in each set where it shows one category."""
    sets = {each.name: each for each in evaluation.sets}
    parts = [(name, part) for group in evaluation.groups for name in sets for part in group.by_image[name]]
    key = next((key for key in RANKING if any(key in part.values for _, part in parts)), None)
    if key is None:
        return None
    found: dict[Pairing, dict[str, tuple[str, float]]] = defaultdict(dict)
    for name, (entries, values) in parts:
        for entry, value in zip(entries, values.get(key, ()), strict=False):
            if not np.isnan(value):
                found[entry.pairing][name] = entry.name, float(value)

    sign, count = 1 if METRICS[key].higher else -1, 6 if len(sets) == 1 else 4

    def ends(merits: Mapping[Pairing, float]) -> tuple[list[Pairing], list[Pairing]]:
        ranked = sorted(merits, key=merits.__getitem__, reverse=True)
        return ranked[: min(count, (len(ranked) + 1) // 2)], ranked[::-1][: min(count, len(ranked) // 2)]

    best, worst = ends({each: sign * np.mean([v for _, v in row.values()]) for each, row in found.items()})
    sections = {"Best": best, "Worst": worst}
    first, last = evaluation.baseline, next((n for n in reversed(sets) if n != evaluation.baseline), None)
    if last is not None:
        gains = {
            s: sign * (row[last][1] - row[first][1]) for s, row in found.items() if {first, last} <= set(row)
        }
        up, down = ends(gains)
        sections[f"Where {last} gains most on {first}"] = [each for each in up if gains[each] > 0]
        sections[f"Where {last} loses most to {first}"] = [each for each in down if gains[each] < 0]

    def row(pairing: Pairing) -> tuple[str, dict[str, Picture]]:
        return pairing[1], {
            name: Picture(data_uri(read_image(sets[name].folder / file)), value)
            for name, (file, value) in found[pairing].items()
        }

    shown = {title: list(map(row, pairings)) for title, pairings in sections.items() if pairings}
    return {"metric": METRICS[key], "sections": shown}
