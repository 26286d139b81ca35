"""The report's dot charts, which charts.html draws. Their labels stay text that can be searched."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from urllib.parse import urlencode

from hoifast.evaluation.bootstrap import Estimate
from hoifast.evaluation.groups import Group
from hoifast.evaluation.metrics import METRICS, Metric
from hoifast.evaluation.scoring import Evaluation

PLOTTED = "pcs_body", "pdd_body_kl", "hodd_body_kl", "hoif", "hoif_builtin", "r_top1", "clip_distance"

Rows = Mapping[str, Sequence[Estimate | None]]  # by label, with a place for each series


class Chart:
    def __init__(self, metric: Metric, series: Sequence[str], rows: Rows, *also_shown: float) -> None:
        self.metric, self.series, self.rows, self.links = metric, series, rows, dict[str, str]()
        values = [end for row in rows.values() for each in row if each for end in each if end is not None]
        values += also_shown
        self.ticks = _ticks(min(values), max(values))

    def place(self, value: float) -> str:
        """How far along the axis, as a CSS percentage."""
        return f"{(value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"


def difference_charts(evaluation: Evaluation, group: Group) -> Iterator[Chart]:
    for key in PLOTTED:
        rows = {name: [own.get(key)] for name, own in group.differences.items()}
        compared = (group.scores[name].get(key) for name in (evaluation.baseline, *rows))
        if any(map(any, rows.values())) and _varies(METRICS[key], compared):
            yield Chart(METRICS[key], [METRICS[key].label], rows, 0)


def category_charts(evaluation: Evaluation, group: Group) -> Iterator[Chart]:
    """The best category comes first, and each label links to the view of that category."""
    names, categories = [each.name for each in evaluation.sets], group.by_category.items()
    for key in PLOTTED if len(group.members) > 1 else ():
        rows = {label: [own.get(name, {}).get(key) for name in names] for label, own in categories}
        if _varies(metric := METRICS[key], (each for row in rows.values() for each in row)):
            means = {label: fmean(e.value for e in row if e) for label, row in rows.items() if any(row)}
            best_first = sorted(means, key=means.__getitem__, reverse=metric.higher)
            chart = Chart(metric, names, {label: rows[label] for label in best_first})
            for label in best_first:
                view = {"category": evaluation.category_title(group, label), "metric": key}
                chart.links[label] = "#" + urlencode(view, errors="replace")
            yield chart


def _varies(metric: Metric, estimates: Iterable[Estimate | None]) -> bool:
    """A chart of figures that all print alike would magnify their rounding."""
    return len({metric.shown(each.value) for each in estimates if each}) > 1


def _ticks(low: float, high: float) -> list[float]:
    """Up to seven round numbers at even steps, from at most `low` to at least `high`."""
    rough = (high - low or abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
