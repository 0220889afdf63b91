import numpy as np
import pytest
from scipy import ndimage

from critic_core.imaging.filters import apply_gaussian_blur, apply_max_filter, apply_top_hat, get_changed_mask


@pytest.fixture(params=[(19, 30), (19, 30, 1), (19, 30, 3), (1, 5, 2)], ids=str)
def values(request):
    return np.random.default_rng(0).random(request.param, np.float32)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 41])
def test_max_filter_matches_scipy(values, size):
    np.testing.assert_array_equal(apply_max_filter(values, size), ndimage.maximum_filter(values, size, axes=(0, 1)))


@pytest.mark.parametrize("sigma", [0, 0.25, 0.75, 2, 10])
def test_gaussian_blur_matches_scipy(values, sigma):
    expected = ndimage.gaussian_filter(values, sigma, mode="nearest", truncate=3, axes=(0, 1))
    np.testing.assert_allclose(apply_gaussian_blur(values, sigma), expected, atol=1e-6)


def test_top_hat_matches_scipy(values):
    np.testing.assert_array_equal(apply_top_hat(values, 7), ndimage.white_tophat(values, 7, axes=(0, 1)))


def test_changed_mask_ignores_shifted_edge_and_marks_new_color():
    before = np.zeros((12, 12, 3), np.float32)
    before[:, 6:] = 1
    after = before.copy()
    after[:, 5] = 1
    after[3, 1] = (0.5, 0, 0)
    assert np.argwhere(get_changed_mask(before, after)).tolist() == [[3, 1]]
