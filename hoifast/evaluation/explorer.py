"""The data behind the report's view of one category: its figures, and its worst images by each metric."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hoifast.evaluation.bootstrap import Estimate
from hoifast.evaluation.groups import Group, Measured
from hoifast.evaluation.metrics import METRICS, Metric
from hoifast.evaluation.scoring import Evaluation
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri, thumbnail

SHOWN = 4  # images of each set, for a category and a metric
MAX_THUMBNAILS = 5000  # about 20 MB. A larger evaluation shows fewer images of each set, but at least one
SIDE = 160

Ranked = list[tuple[Path, str]]  # the worst images of one set, each with its value as it is printed


def explorer_data(evaluation: Evaluation) -> dict[str, Any]:
    names, scores, worst = [each.name for each in evaluation.sets], {}, {}
    for group in evaluation.groups:
        for index, (label, own) in enumerate(group.by_category.items()):
            title = evaluation.category_title(group, label)
            cells = {key: [_cell(key, own.get(name, {}).get(key)) for name in names] for key in METRICS}
            scores[title] = {key: row for key, row in cells.items() if any(row)}
            worst[title] = dict(_worst(evaluation, group, index))

    def files(count: int) -> list[Path]:
        rows = (row for each in worst.values() for by_set in each.values() for row in by_set if row)
        return list(dict.fromkeys(path for row in rows for path, _ in row[:count]))

    count = next((count for count in range(SHOWN, 1, -1) if len(files(count)) <= MAX_THUMBNAILS), 1)
    numbers = {path: number for number, path in enumerate(files(count))}

    def sheets(title: str) -> dict[str, Any]:
        return {
            name: [row and [(numbers[path], path.name, text) for path, text in row[:count]] for row in by_set]
            for name, by_set in worst[title].items()
        }

    return {
        "sets": names,
        "metrics": {
            key: {"title": each.title, "higher": each.higher, "quantity": each.quantity or key}
            for key, each in METRICS.items()
            if any(key in own for own in scores.values())
        },
        "categories": {title: {"scores": scores[title], "worst": sheets(title)} for title in scores},
        "thumbnails": [data_uri(thumbnail(read_image(path), SIDE)) for path in numbers],
    }


def _cell(key: str, estimate: Estimate | None) -> dict[str, Any] | None:
    if estimate is None:
        return None
    value, metric = estimate.value, METRICS[key]
    return {"value": value, "text": metric.shown(value), "interval": metric.interval(estimate)}


def _worst(evaluation: Evaluation, group: Group, index: int) -> Iterator[tuple[str, list[Ranked | None]]]:
    """For each quantity that one category has, each set's worst images, or None if it was not measured."""
    parts = [(each.folder, group.by_image[each.name][index]) for each in evaluation.sets]
    for name, metric in {metric.quantity or key: metric for key, metric in METRICS.items()}.items():
        if any(name in part.values and not np.isnan(part.values[name]).all() for _, part in parts):
            yield name, [_ranked(folder, part, name, metric) for folder, part in parts]


def _ranked(folder: Path, part: Measured, quantity: str, metric: Metric) -> Ranked | None:
    """An image with no value comes before all, and one with the full score is left out."""
    if not len(values := part.values.get(quantity, np.empty(0))):
        return None
    merits = np.nan_to_num(values if metric.higher else -values, nan=-np.inf)
    rows = [row for row in np.argsort(merits, kind="stable") if merits[row] < 1][:SHOWN]
    texts = ("not found" if np.isnan(value) else metric.shown(value) for value in values[rows].tolist())
    return [(folder / part.entries[row].name, text) for row, text in zip(rows, texts, strict=True)]
