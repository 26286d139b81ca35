"""The metrics of one category's images, each with its bootstrap replicates, and the intervals from those."""

import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hoifast.evaluation.distances import Array, kl_divergence, wasserstein
from hoifast.evaluation.metrics import BINS, ROUNDING

REPLICATES = 1000
KNOTS = 32  # enough for the spread of a Wasserstein distance; the value itself is exact

Values = Mapping[str, Array]  # by quantity, a row an image
Draws = dict[str, Array]  # by metric [1 + REPLICATES]: the value, then those of the resamples


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # of its 95% interval
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and max(self.low, -self.high) > ROUNDING


def seed_of(category: str) -> int:
    return zlib.crc32(category.encode())


def resamples(count: int, seed: int) -> Iterator[Array]:
    """Blocks of weights [b, count]: first the sample itself, then its resamples.

    These draw count − 1 images, which makes a mean's variance unbiased (McCarthy and Snowden, 1985).
    """
    yield np.ones((1, count))
    random, block = np.random.default_rng(seed), max(1, 2**19 // count)
    for start in range(0, REPLICATES, block):
        size = min(block, REPLICATES - start)
        yield random.multinomial(count - 1, np.full(count, 1 / count), size).astype(float)


def draw(values: Values, real: Values, seed: int) -> Draws:
    """Means of `values`, or for quantities with `BINS` the distances to `real`, whose images stay fixed.

    One seed resamples equally many images alike, so the draws of two methods subtract as pairs.
    """
    if not values:
        return {}
    count = len(next(iter(values.values())))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # 0/0 gives NaN, for no value
        blocks = [
            _metrics(weights, values, real, KNOTS if index else None)
            for index, weights in enumerate(resamples(count, seed))
        ]
    defined = [metric for metric, (value,) in blocks[0].items() if not np.isnan(value)]
    return {metric: np.concatenate([block[metric] for block in blocks]) for metric in defined}


def draw_whole(terms: Array, categories: Sequence[str]) -> Array:
    """The draws of a mean in which all images weigh the same. Each is still resampled within its category."""
    names, total = np.array(categories), np.zeros(1 + REPLICATES)
    for name in dict.fromkeys(categories):
        own = terms[names == name]
        total += len(own) * draw({"mean": own}, {}, seed_of(name))["mean"]
    return total / len(terms)


def _metrics(weights: Array, values: Values, real: Values, knots: int | None) -> Draws:
    metrics: Draws = {}
    for name, rows in values.items():
        if name not in BINS:
            metrics[name] = weights @ np.nan_to_num(rows) / (weights @ ~np.isnan(rows))
        elif name in real:
            pairs = zip(rows.reshape(len(rows), -1).T, real[name].reshape(len(real[name]), -1).T, strict=True)
            if columns := [(ours, theirs) for ours, theirs in pairs if not np.isnan(theirs).all()]:
                metrics[f"{name}_kl"] = np.mean([kl_divergence(weights, *c, BINS[name]) for c in columns], 0)
                metrics[f"{name}_w"] = np.nanmean([wasserstein(weights, *c, knots) for c in columns], 0)
    return metrics


class Average:
    """The mean of each metric's draws over categories, which all weigh the same."""

    def __init__(self, first: Draws | None = None) -> None:
        self.totals: Draws = {}
        self.counts: Draws = {}
        self.without_interval: set[str] = set()  # metrics with no replicates, as in a category of one image
        self.add(first or {})

    def add(self, draws: Draws) -> None:
        for metric, values in draws.items():
            self.totals[metric] = self.totals.get(metric, 0) + np.nan_to_num(values)
            self.counts[metric] = self.counts.get(metric, 0) + 1.0 * ~np.isnan(values)
            if np.isnan(values[1:]).all():
                self.without_interval.add(metric)

    def estimates(self, *, differences: bool = False) -> dict[str, Estimate]:
        estimates = {}
        for metric, totals in self.totals.items():
            counted = self.counts[metric] > 0
            draws = totals[counted] / self.counts[metric][counted]
            value, replicates = float(draws[0]), draws[1:]
            if metric in self.without_interval:
                estimates[metric] = Estimate(value)
                continue
            # Resampling inflates a distance between samples, so its replicates give only the spread.
            # In a difference that bias cancels.
            if metric.rpartition("_")[0] in BINS and not differences:
                replicates = np.maximum(replicates + value - replicates.mean(), 0)
            low, high = np.quantile(replicates, [0.025, 0.975]).tolist()
            estimates[metric] = Estimate(value, min(low, value), max(high, value))
        return estimates
