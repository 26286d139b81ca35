import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from hoifast.perception.contacts import closest_contacts, contour_points, outer_contours

seeds = st.integers(0, 2**32)


@given(seeds)
def test_contours_follow_the_outer_boundary(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30, 41)), 1.5) > 0
    filled = ndimage.binary_fill_holes(mask)
    boundary = np.argwhere(filled & ~ndimage.binary_erosion(filled))[:, ::-1]
    contours = outer_contours(mask)
    assert len(contours) == ndimage.label(filled, np.ones((3, 3)))[1]
    assert cdist(contour_points(contours, None), boundary).min(1).max() == 0

    distances = cdist(contour_points([c for c in contours if len(c) > 1], 2000), boundary)
    assert distances.min(1).max() <= 0.5**0.5 + 1e-9  # halfway along a diagonal step
    lone = sum(len(contour) == 1 for contour in contours)
    assert (distances.min(0) > 0.5).sum() == lone


def test_points_are_evenly_spaced_and_pieces_share_them_by_perimeter():
    mask = np.zeros((64, 100), bool)
    mask[2:27, 2:27] = mask[40:49, 60:69] = True  # perimeters 96 and 32
    mask[10:20, 10:20] = False
    points = contour_points(outer_contours(mask), 64)
    assert (points[:, 0] < 50).sum() == 48
    np.testing.assert_allclose(np.sort(cdist(points, points))[:, 1:3], 2)


@pytest.mark.parametrize("count", [64, None])
def test_one_pixel_is_one_point(count):
    mask = np.zeros((9, 9), bool)
    mask[3, 8] = True
    assert contour_points(outer_contours(mask), count).tolist() == [[8, 3]]


def test_a_mask_may_be_a_strided_view():
    mask = np.zeros((9, 12), bool)
    mask[3, 8] = True
    assert outer_contours(mask.T[::-1])[0].tolist() == [[3, 3]]


@given(seeds, st.integers(0, 20), st.integers(1, 30), st.integers(1, 8))
def test_contacts_equal_a_search_of_every_pair(seed, joint_count, point_count, pairs):
    rng = np.random.default_rng(seed)  # a small grid, so that there are ties
    joints, points = rng.integers(8, size=(joint_count, 3)) / 1, rng.integers(8, size=(point_count, 2)) / 1
    distances = cdist(joints[:, :2], points)
    closest = sorted(np.ndindex(distances.shape), key=distances.__getitem__)[:pairs]
    expected = [[*end, distances[j, p]] for j, p in closest for end in (joints[j, :2], points[p])]
    np.testing.assert_allclose(closest_contacts(joints, points, pairs), np.reshape(expected, (-1, 3)))
