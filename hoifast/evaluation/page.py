"""Arranges an evaluation for report.html: its tables, charts and pictures."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hoifast.evaluation import bootstrap, distances
from hoifast.evaluation.charts import category_charts, difference_charts
from hoifast.evaluation.detections import SCRIPT_FLOOR
from hoifast.evaluation.explorer import explorer_data
from hoifast.evaluation.folders import Pairing
from hoifast.evaluation.groups import Group, Scores
from hoifast.evaluation.metrics import BINS, METRICS, Metric
from hoifast.evaluation.models import OPTIONS
from hoifast.evaluation.published import Published, caveats, counterparts
from hoifast.evaluation.scoring import SELECTION_CAVEAT, Evaluation
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri, render, thumbnail

RANKING = "pcs_body", "clip_distance", "hoif"  # the gallery is ranked by the first that was computed


def page(evaluation: Evaluation) -> str:
    script = Path(__file__).with_name("report.js").read_text(encoding="utf-8")
    return render(
        "evaluation/report.html",
        evaluation=evaluation,
        names=[each.name for each in evaluation.sets],
        selection_caveat=SELECTION_CAVEAT,
        rows=rows,
        verdict=verdict,
        beside_published=_beside_published,
        caveats=caveats,
        difference_charts=difference_charts,
        category_charts=category_charts,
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

    It is not marked if the two printed figures are equal, or if unpaired images reverse their order.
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
        paired = (each for each, row in found.items() if each.seed is not None and {first, last} <= set(row))
        gains = {each: sign * (found[each][last][1] - found[each][first][1]) for each in paired}
        up, down = ends(gains)
        sections[f"Where {last} gains most on {first}"] = [each for each in up if gains[each] > 0]
        sections[f"Where {last} loses most to {first}"] = [each for each in down if gains[each] < 0]

    def row(pairing: Pairing) -> tuple[str, dict[str, tuple[str, float]]]:
        return pairing.stem, {
            name: (data_uri(thumbnail(read_image(sets[name].folder / file))), value)
            for name, (file, value) in found[pairing].items()
        }

    shown = {title: list(map(row, pairings)) for title, pairings in sections.items() if pairings}
    return {"metric": METRICS[key], "sections": shown}
