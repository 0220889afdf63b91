import numpy as np
import pytest
from scipy import ndimage

from critic_core.imaging.geometry import Box
from critic_core.imaging.morphology import (
    compute_distance_transform,
    dilate_mask,
    erode_mask,
    find_components,
    get_bounding_box,
    label_components,
)

# A strided view, because OpenCV accepts only some memory layouts.
MASK = (np.random.default_rng(0).random((60, 80)) > 0.8)[::-1, ::2]


def test_label_components_matches_scipy():
    labels, count = label_components(MASK)
    expected_labels, expected_count = ndimage.label(MASK, np.ones((3, 3)))
    assert count == expected_count
    assert len(set(zip(labels.ravel(), expected_labels.ravel(), strict=True))) == count + 1


def test_find_components_partitions_mask():
    coverage = np.zeros(MASK.shape, int)
    for box, component in find_components(MASK):
        assert get_bounding_box(component) == Box(0, 0, *box.size)
        coverage[box.slices] += component
    np.testing.assert_array_equal(coverage, MASK)


def test_distance_transform_matches_scipy():
    np.testing.assert_allclose(compute_distance_transform(MASK), ndimage.distance_transform_edt(~MASK), atol=1e-4)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_dilate_and_erode_match_scipy(size):
    np.testing.assert_array_equal(dilate_mask(MASK, size), ndimage.maximum_filter(MASK, size))
    np.testing.assert_array_equal(erode_mask(~MASK, size), ndimage.minimum_filter(~MASK, size))


def test_bounding_box_covers_nonzero_pixels():
    mask = np.zeros((10, 20), np.float32)
    mask[2, 17] = mask[7, 3] = 0.1
    assert get_bounding_box(mask) == Box(3, 2, 18, 8)


@pytest.mark.parametrize("shape", [(4, 5), (0, 5)])
def test_morphology_accepts_empty_mask(shape):
    mask = np.zeros(shape, bool)
    assert get_bounding_box(mask) == Box(0, 0, 0, 0)
    assert label_components(mask)[1] == 0
    assert find_components(mask) == []
    np.testing.assert_array_equal(dilate_mask(mask, 3), mask)
    np.testing.assert_array_equal(compute_distance_transform(mask), np.full(shape, 1e9))
