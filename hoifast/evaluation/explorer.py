"""The data behind the report's view of one category: its figures, and its worst images by each metric."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hoifast.evaluation.groups import Group, Measured
from hoifast.evaluation.metrics import METRICS
from hoifast.evaluation.scoring import Evaluation
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri

SHOWN = 4  # images of each set, for a category and a metric
THUMBNAILS = 5000  # about 20 MB. A larger evaluation shows fewer images of each set, but at least one
SIDE = 160


def explorer_data(evaluation: Evaluation) -> dict[str, Any]:
    names = [each.name for each in evaluation.sets]
    members = [(g, index, label) for g in evaluation.groups for index, label in enumerate(g.by_category)]
    rankings = [dict(_worst(evaluation, group, index)) for group, index, _ in members]

    def files(count: int) -> list[Path]:
        rows = (row[:count] for worst in rankings for by_set in worst.values() for row in by_set if row)
        return list(dict.fromkeys(path for row in rows for path, _, _ in row))

    count = next((count for count in range(SHOWN, 1, -1) if len(files(count)) <= THUMBNAILS), 1)
    numbers = {path: number for number, path in enumerate(files(count))}
    categories, used = {}, set[str]()
    for (group, _, label), worst in zip(members, rankings, strict=True):
        scores = group.by_category[label]
        keys = [key for key in METRICS if any(key in scores.get(name, {}) for name in names)]
        used.update(keys)
        categories[category_title(evaluation, group, label)] = {
            "scores": {
                key: [
                    each
                    and {
                        "value": each.value,
                        "text": METRICS[key].shown(each.value),
                        "interval": METRICS[key].interval(each),
                    }
                    for each in (scores.get(name, {}).get(key) for name in names)
                ]
                for key in keys
            },
            "worst": {
                quantity: [row and [(numbers[path], *rest) for path, *rest in row[:count]] for row in by_set]
                for quantity, by_set in worst.items()
            },
        }
    return {
        "sets": names,
        "metrics": {
            key: {"title": each.title, "higher": each.higher, "quantity": each.quantity or key}
            for key, each in METRICS.items()
            if key in used
        },
        "categories": categories,
        "thumbnails": [data_uri(read_image(path), SIDE) for path in numbers],
    }


def category_title(evaluation: Evaluation, group: Group, label: str) -> str:
    """A category that is in two splits has other rivals for R-accuracy in each."""
    return f"{label} ({group.name})" if sum(label in g.by_category for g in evaluation.groups) > 1 else label


def _worst(evaluation: Evaluation, group: Group, index: int) -> Iterator[tuple[str, list[Any]]]:
    parts = [(each.folder, group.by_image[each.name][index]) for each in evaluation.sets]
    quantities = {metric.quantity or key: key for key, metric in METRICS.items()}
    for quantity, key in quantities.items():
        if any(quantity in part.values and not np.isnan(part.values[quantity]).all() for _, part in parts):
            yield quantity, [_ranked(folder, part, quantity, key) for folder, part in parts]


def _ranked(folder: Path, part: Measured, quantity: str, key: str) -> list[tuple[Path, str, str]] | None:
    """The worst first, or None if none was measured.

    An image with no value comes before all, and one with the full score is left out.
    """
    metric, values = METRICS[key], part.values.get(quantity, np.empty(0))
    if not len(values):
        return None
    merits = np.nan_to_num(values if metric.higher else -values, nan=-np.inf)
    rows = [row for row in np.argsort(merits, kind="stable") if merits[row] < 1][:SHOWN]
    return [
        (
            folder / part.entries[row].name,
            Path(part.entries[row].name).name,
            "not found" if np.isnan(values[row]) else metric.shown(float(values[row])),
        )
        for row in rows
    ]
