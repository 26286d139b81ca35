"""Charts with one row a label, which "reports/charts.html" draws. Labels stay text that can be searched."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Mark(NamedTuple):
    """A value, and its interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Chart:
    series: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Mark | None]]]  # a label, and a mark for each series that has one
    ticks: Sequence[float]

    def place(self, value: float) -> str:
        """How far along the axis, as a CSS percentage."""
        return f"{(value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"


def chart(
    series: Sequence[str], rows: Mapping[str, Sequence[float | Mark | None]], *, zero: bool = True
) -> Chart:
    """`rows` has a value for each of `series`, or None. With `zero` the axis includes 0, as bars need."""
    marks = [
        (label, [each if each is None or isinstance(each, Mark) else Mark(each) for each in values])
        for label, values in rows.items()
    ]
    values = [end for _, row in marks for mark in row if mark for end in mark if end is not None]
    values += [0.0] if zero or not values else []
    return Chart(series, marks, ticks(min(values), max(values)))


def ticks(low: float, high: float) -> list[float]:
    """Up to seven round numbers at even steps, from at most `low` to at least `high`."""
    rough = (high - low or abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
