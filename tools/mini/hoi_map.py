"""HICO-DET's mean average precision, in its default setting, as QPIC and GEN-VLKT compute it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from hoifast.boxes import iou
from hoifast.data.categories import Category
from hoifast.data.hico import Pair

Prediction = tuple[Pair, float]  # with its score
LEAST_IOU = 0.5  # of the person's box and of the object's
RECALLS = np.arange(11) * 0.1  # Pascal VOC 2007's eleven points


def average_precisions(
    predictions: Sequence[Sequence[Prediction]], truths: Sequence[Sequence[Pair]]
) -> dict[Category, float]:
    """For each category that has a true pair. Both arguments have one entry an image."""
    outcomes: dict[Category, list[tuple[float, bool]]] = defaultdict(list)
    for predicted, true in zip(predictions, truths, strict=True):
        found: set[int] = set()
        for pair, score in sorted(predicted, key=lambda each: -each[1]):
            index = _best_match(pair, true)
            outcomes[pair.category].append((score, index is not None and index not in found))
            if index is not None:
                found.add(index)
    totals = Counter(pair.category for true in truths for pair in true)
    return {category: _average_precision(outcomes[category], total) for category, total in totals.items()}


def _best_match(pair: Pair, true: Sequence[Pair]) -> int | None:
    overlaps = [
        min(iou(pair.person, each.person), iou(pair.object, each.object)) * (each.category == pair.category)
        for each in true
    ]
    return int(np.argmax(overlaps)) if max(overlaps, default=0) >= LEAST_IOU else None


def _average_precision(outcomes: list[tuple[float, bool]], total: int) -> float:
    hits = np.cumsum([hit for _, hit in sorted(outcomes, key=lambda each: -each[0])])
    precision, recall = hits / np.arange(1, len(hits) + 1), hits / total
    return float(np.mean([precision[recall >= least].max(initial=0) for least in RECALLS]))
