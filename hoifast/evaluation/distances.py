"""Distances between two samples. NaN in a sample is an image in which the thing was not found.

`weights` [B, n] says how often each of B resamples draws each of the n generated images.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.special import rel_entr
from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_statistics_to_metric
from torch_fidelity.metric_kid import kernel_poly

from hoifast.evaluation.cache import Stored

Array = NDArray[np.floating]
Features = Array | Stored  # [n, d]

SMOOTHING = 1.0  # the Gaussian's σ, in bins
FLOOR = 0.01  # this share of each histogram is spread evenly, so that no bin is empty
BLOCK = 1000  # rows of features that are read together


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


def _blocks(features: Features) -> Iterator[Array]:
    return (features[start : start + BLOCK] for start in range(0, len(features), BLOCK))


def moments(features: Features) -> dict[str, Array]:
    """The mean and the covariance."""
    count = len(features)
    origin = features[:1][0].astype(float)  # centring on one row keeps the sums precise
    total, outer = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
    for block in _blocks(features):
        rows = block - origin
        total += rows.sum(0)
        outer += rows.T @ rows
    return {"mu": origin + total / count, "sigma": (outer - np.outer(total, total / count)) / (count - 1)}


def frechet_distance(first: dict[str, Array], second: dict[str, Array]) -> float:
    """Between Gaussians of those `moments`. Rounding can take it just under zero."""
    return max(0.0, fid_statistics_to_metric(first, second, verbose=False)[KEY_METRIC_FID])


def mean_kernels(features: Features, others: Features | None = None) -> Array:
    """[n]: each row's mean of KID's kernel (x·y/d + 1)³ with `others`, or else with the remaining rows."""
    sums = []
    for i, rows in enumerate(_blocks(features)):
        total = np.zeros(len(rows))
        for j, columns in enumerate(_blocks(features if others is None else others)):
            kernel = kernel_poly(rows, columns)
            if others is None and i == j:
                np.fill_diagonal(kernel, 0)
            total += kernel.sum(1, dtype=float)
        sums.append(total)
    return np.concatenate(sums) / (len(features) - 1 if others is None else len(others))


def kernel_terms(generated: Features, real: Features, among_real: float) -> Array:
    """[n], whose mean is KID: the unbiased squared MMD. `among_real` is the mean of `mean_kernels(real)`.

    Each term lies from that mean by its image's first-order influence on it (Hoeffding, 1948), so KID is
    resampled as any mean is. Resampling the images themselves would pair each with its own copies.
    """
    within, across = mean_kernels(generated), mean_kernels(generated, real)
    return 2 * (within - across) - within.mean() + among_real
