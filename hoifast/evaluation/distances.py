"""Distances between two samples. NaN in a sample is an image in which the thing was not found.

`weights` [B, n] says how often each of B resamples draws each of the n generated images.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.special import rel_entr
from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_statistics_to_metric
from torch_fidelity.metric_kid import kernel_mmd

Array = NDArray[np.floating]

SMOOTHING = 1.0  # the Gaussian's σ, in bins
FLOOR = 0.01  # this share of each histogram is spread evenly, so that no bin is empty
KID_SUBSETS, KID_SIZE = 100, 1000


class Features(Protocol):
    """[n, d], which need not be in memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: NDArray[np.intp], /) -> Array: ...


def kl_divergence(weights: Array, generated: Array, real: Array, edges: Array) -> Array:
    """[B]: KL(generated ‖ real) of smoothed histograms. Failures have a bin of their own."""
    bins = len(edges) - 1
    spread = np.eye(bins + 1)  # row k: where an image in bin k counts
    spread[:bins, :bins] = gaussian_filter1d(np.eye(bins), SMOOTHING, mode="reflect")
    spread = (1 - FLOOR) * spread + FLOOR / (bins + 1)

    def rows(values: Array) -> Array:
        return spread[np.where(np.isnan(values), bins, np.digitize(values, edges[1:-1]))]

    return rel_entr(weights @ rows(generated) / weights.sum(1, keepdims=True), rows(real).mean(0)).sum(1)


def wasserstein(weights: Array, generated: Array, real: Array, knots: int | None = None) -> Array:
    """[B]: ∫|F − G| between the distributions of what was found, or NaN where nothing was.

    It is exact unless `knots` limits the points at which the two functions are compared.
    """
    found, real = ~np.isnan(generated), np.sort(real[~np.isnan(real)])
    points = np.unique(np.concatenate([generated[found], real]))
    if knots is not None and len(points) > knots:
        points = points[np.linspace(0, len(points) - 1, knots).astype(int)]
    middles = (points[:-1].astype(float) + points[1:]) / 2
    order = np.flatnonzero(found)[np.argsort(generated[found])]
    counts = np.pad(weights[:, order].cumsum(1), [(0, 0), (1, 0)])
    with np.errstate(invalid="ignore"):
        below = counts[:, np.searchsorted(generated[order], middles)] / counts[:, -1:]
    gaps = np.abs(below - np.searchsorted(real, middles) / len(real)) @ np.diff(points)
    return np.where(counts[:, -1] > 0, gaps, np.nan)


def moments(features: Features) -> dict[str, Array]:
    """The mean and the covariance, from a thousand rows at a time."""
    count = len(features)
    origin = features[np.arange(1)][0].astype(float)  # sums about a row lose fewer digits than about zero
    total, products = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
    for start in range(0, count, 1000):
        rows = features[np.arange(start, min(start + 1000, count))] - origin
        total += rows.sum(0)
        products += rows.T @ rows
    return {"mu": origin + total / count, "sigma": (products - np.outer(total, total / count)) / (count - 1)}


def frechet_distance(first: dict[str, Array], second: dict[str, Array]) -> float:
    """Between Gaussians of those `moments`. Rounding can take it just under zero."""
    return max(0.0, fid_statistics_to_metric(first, second, verbose=False)[KEY_METRIC_FID])


def kernel_distance(generated: Features, real: Features) -> float:
    """KID: the unbiased squared MMD under (x·y/d + 1)³, averaged over random subsets."""
    size, random = min(len(generated), len(real), KID_SIZE), np.random.default_rng(0)
    subsets = 1 if len(generated) == len(real) == size else KID_SUBSETS

    def subset(features: Features) -> Array:
        return features[random.choice(len(features), size, replace=False)]

    return float(np.mean([kernel_mmd(subset(generated), subset(real)) for _ in range(subsets)], dtype=float))
