import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage, stats
from torch_fidelity.metric_kid import kernel_mmd

from hoifast.evaluation import distances
from hoifast.evaluation.bootstrap import draw_whole
from hoifast.evaluation.distances import (
    frechet_distance,
    kernel_terms,
    kl_divergence,
    mean_kernels,
    moments,
    wasserstein,
)

EDGES = np.linspace(-1, 1, 21)
samples = st.lists(st.floats(-2, 2, width=32), min_size=1, max_size=30).map(np.float32)


def once(values):
    return np.ones((1, len(values)))


@given(samples, samples)
def test_kl_is_scipys_entropy_of_the_smoothed_histograms(generated, real):
    def histogram(values):
        counts, _ = np.histogram(values.clip(-1, 1).astype(float), EDGES)
        return 0.99 * np.append(ndimage.gaussian_filter1d(counts / len(values), 1), 0) + 0.01 / 21

    expected = stats.entropy(histogram(generated), histogram(real))
    assert kl_divergence(once(generated), generated, real, EDGES) == pytest.approx([expected], abs=1e-9)


def test_failures_count_in_kl_and_not_in_wasserstein():
    generated, real = np.array([0.5, np.nan]), np.array([0.5, 0.5])
    # One bin and the failures': (1/2, 1/2) against (1, 0), each mixed with 1% of (1/2, 1/2).
    expected = 0.5 * np.log(0.5 / 0.995) + 0.5 * np.log(0.5 / 0.005)
    assert kl_divergence(once(generated), generated, real, np.array([0, 1])) == pytest.approx([expected])
    gaps = wasserstein(np.array([[1.0, 1], [0, 2]]), generated, real + 0.25)
    np.testing.assert_allclose(gaps, [0.25, np.nan])


@given(samples, samples, st.integers(0, 99))
def test_wasserstein_is_scipys_for_any_resample(generated, real, seed):
    weights = np.random.default_rng(seed).multinomial(9, once(generated)[0] / len(generated), 3).astype(float)
    expected = [stats.wasserstein_distance(generated, real, row) for row in weights]
    assert wasserstein(weights, generated, real) == pytest.approx(expected, abs=1e-6)


def test_few_knots_follow_the_exact_distance():
    random = np.random.default_rng(0)
    generated, real = random.normal(0.3, 1, 50), random.normal(0, 1, 200)
    weights = random.multinomial(49, np.full(50, 0.02), 500).astype(float)
    exact, rough = (wasserstein(weights, generated, real, knots) for knots in (None, 32))
    assert rough.std() == pytest.approx(exact.std(), rel=0.05)


@given(samples)
def test_a_sample_is_at_no_distance_from_itself(values):
    assert kl_divergence(once(values), values, values, EDGES) == pytest.approx([0], abs=1e-12)
    assert wasserstein(once(values), values, values) == pytest.approx([0], abs=1e-12)


def test_frechet_distance_is_scipys_on_more_rows_than_a_chunk():
    random = np.random.default_rng(0)
    first = (random.normal(100, 1, (2300, 6)) @ random.normal(size=(6, 6))).astype("f4")
    second = first[:700] * random.uniform(1, 1.02, (700, 6)).astype("f4")
    a, b = np.cov(first.T), np.cov(second.T)
    shift = first.mean(0, dtype=float) - second.mean(0, dtype=float)
    expected = shift @ shift + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert frechet_distance(moments(first), moments(second)) == pytest.approx(expected)
    assert frechet_distance(moments(first), moments(first)) == pytest.approx(0, abs=1e-6)


def terms(generated, real):
    return kernel_terms(generated, real, mean_kernels(real).mean())


def test_kid_matches_a_case_worked_by_hand():
    # k = (xy + 1)³: within {0, 1} it is 1, within {1, 2} 27, and across them 1, 1, 8 and 27.
    assert terms(np.array([[0.0], [1]]), np.array([[1.0], [2]])).mean() == pytest.approx(1 + 27 - 37 / 2)


def test_kid_in_blocks_is_the_librarys_and_its_spread_the_jackknifes(monkeypatch):
    generated, real = np.random.default_rng(0).normal([[[0.5]], [[0]]], size=(2, 100, 16))
    monkeypatch.setattr(distances, "BLOCK", 30)
    own = terms(generated, real)
    assert own.mean() == pytest.approx(kernel_mmd(generated, real))
    left_out = [terms(np.delete(generated, row, 0), real).mean() for row in range(100)]
    np.testing.assert_allclose(own, 100 * own.mean() - 99 * np.array(left_out), atol=0.05 * own.std())


def test_kids_replicates_spread_as_it_does_over_fresh_images():
    random = np.random.default_rng(0)
    centres, categories = random.normal(size=(4, 16)).repeat(15, 0), np.repeat(list("abcd"), 15).tolist()
    real = random.normal(centres)
    draws = np.array([draw_whole(terms(random.normal(centres + 0.2), real), categories) for _ in range(300)])
    assert np.sqrt(draws[:, 1:].var(1).mean()) == pytest.approx(draws[:, 0].std(), rel=0.15)
