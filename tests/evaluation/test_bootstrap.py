import numpy as np
import pytest
from scipy import stats

from hoifast.evaluation.bootstrap import Average, draw, resamples


def averaged(*categories):
    average = Average()
    for seed, values in enumerate(categories):
        average.add(draw({"pcs_body": np.asarray(values, float)}, {}, seed))
    return average.estimates()["pcs_body"]


def test_the_interval_of_a_mean_is_scipys():
    values = np.random.default_rng(0).exponential(size=1500)  # more than one block of resamples
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0, n_resamples=2000)
    value, *interval = averaged(values)
    assert value == pytest.approx(values.mean())
    assert interval == pytest.approx(expected.confidence_interval, abs=0.25 * expected.standard_error)
    assert sum(map(len, resamples(1500, 0))) == 1001


def test_categories_weigh_the_same_and_are_not_resampled():
    assert averaged([1, 1], [0] * 98) == (0.5, 0.5, 0.5)


def test_a_category_of_one_image_allows_no_interval():
    assert averaged([1], [0, 0.5]) == (0.625, None, None)


def test_intervals_cover_the_truth_with_few_images_a_category():
    trials = np.random.default_rng(0).normal(size=(150, 12, 3))
    covered = np.mean([not averaged(*trial).excludes_zero for trial in trials])
    assert 0.9 <= covered <= 0.99


def test_one_seed_pairs_the_resamples():
    values = np.random.default_rng(0).normal(size=30)
    ours, theirs = (draw({"hoif": each}, {}, 7)["hoif"] for each in (values + 0.01, values))
    assert theirs.std() > 0.1
    np.testing.assert_allclose(ours - theirs, 0.01)


def test_distances_average_the_columns_that_the_real_images_have():
    random = np.random.default_rng(0)
    generated, real = random.normal(0, 0.2, (2, 40, 2, 2))
    real[:, 1, 1] = np.nan
    estimates = Average(draw({"pdd_body": generated}, {"pdd_body": real}, 0)).estimates()
    columns = [
        stats.wasserstein_distance(generated[:, j, a], real[:, j, a]) for j, a in ((0, 0), (0, 1), (1, 0))
    ]
    assert estimates["pdd_body_w"].value == pytest.approx(np.mean(columns))
    assert all(low < value < high for value, low, high in estimates.values())
    assert draw({"pdd_body": generated}, {"pdd_body": real * np.nan}, 0) == {}


def difference(ours, theirs, real):
    first, second = (draw({"hodd_body": each}, {"hodd_body": real}, 0) for each in (ours, theirs))
    return Average({metric: first[metric] - second[metric] for metric in first}).estimates(differences=True)


def test_equal_methods_seldom_differ_in_a_distance():
    random = np.random.default_rng(0)
    trials = [
        difference(*random.exponential(0.04, (2, 50)), random.exponential(0.03, 200)) for _ in range(100)
    ]
    for metric in "hodd_body_kl", "hodd_body_w":
        assert 0 < sum(trial[metric].excludes_zero for trial in trials) <= 10


def test_one_changed_image_makes_no_difference():
    theirs, real = np.linspace(0.05, 0.1, 10), np.linspace(0, 0.05, 30)
    for estimate in difference(np.append(theirs[:-1], 0.02), theirs, real).values():
        assert estimate.value < 0 and not estimate.excludes_zero
