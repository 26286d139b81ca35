import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hoifast.errors import InputError
from hoifast.perception.segmenter import Segmenter, clusters
from tests.perception import toys


@pytest.mark.parametrize("zoom", [1, 3])
def test_pieces_join_and_specks_go(segmenter_file, zoom):
    shapes = [
        ("horse", 10, 60, 90, 100),
        ("person", 44, 20, 56, 110),  # cuts the horse in two
        ("ball", 4, 4, 16, 16),
        ("ball", 110, 110, 122, 122),
        ("horse", 120, 10, 122, 12),
    ]
    image = toys.painted(
        (128 * zoom, 128 * zoom), *((name, *np.multiply(box, zoom)) for name, *box in shapes)
    )
    found, nothing = Segmenter(segmenter_file)(torch.stack([image, torch.zeros_like(image)]))
    assert nothing == []
    assert [instance.label for instance in found] == ["person", "horse", "ball", "ball"]
    boxes = [shapes[i][1:] for i in (1, 0, 2, 3)]
    np.testing.assert_allclose([instance.box for instance in found], np.multiply(boxes, zoom), atol=zoom - 1)
    assert ndimage.label(found[1].mask)[1] == 2


def test_the_score_is_the_mean_probability_at_the_images_own_size(segmenter_file):
    [[horse]] = Segmenter(segmenter_file)(toys.painted((40, 72), ("horse", 0, 0, 72, 40))[None])
    assert horse.mask.shape == (40, 72) and horse.mask.all()
    assert horse.score == pytest.approx(1 / (1 + math.exp(-4) + 2 * math.exp(-8)), abs=1e-5)


@given(st.integers(0, 2**32))
def test_clusters_share_out_whole_pieces(seed):
    mask = np.random.default_rng(seed).random((10, 12)).repeat(4, 0).repeat(4, 1) < 0.1
    parts = clusters(mask)
    np.testing.assert_array_equal(sum(parts, np.zeros(mask.shape, int)), mask)
    assert sum(ndimage.label(part)[1] for part in parts) == ndimage.label(mask)[1]


@pytest.mark.parametrize(("labels", "message"), [(None, "needs `labels`"), (["a", "b"], "has 2 labels")])
def test_labels_must_fit_the_output(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        Segmenter(toys.export(toys.NearestColour(), tmp_path / "segmenter.onnx", labels=labels))
